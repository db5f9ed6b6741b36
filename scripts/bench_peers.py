"""cake_jit beside SGLang and compiled torchao, in one process. Prints Markdown tables."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import torch
from tables import heading, host_times, row

import cake_jit
from cake_jit.cli.common import shape
from cake_jit.families.gated_act import workloads as gated_act
from cake_jit.routing.devices import target_of
from cake_jit.routing.table import current_table
from cake_jit.tuning import bench, ledger, timer

PEERS = ["SGLang", "torchao compiled"]


def normal(rows, k, device):
    return torch.randn(rows, 2 * k, dtype=torch.bfloat16, device=device)


def kernels(device, args):
    heading("Microseconds a call", "Form", "M x K", "cake_jit", "Floor", *PEERS)
    for sides, colwise in (("row", False), ("both", True)):
        subject = bench.subject_of(f"gated_act.mxfp8_fwd_{sides}", device)
        for rows, k in args.shape or subject.shapes():
            workload, calls = subject.workload((rows, k)), {}
            # Each gets its own input, in case one's cache hints keep it in the L2 past a flush.
            x = workload.inputs[0]
            if device.type == "cuda" and not colwise and (sglang := peers.sglang()):
                calls[PEERS[0]] = functools.partial(sglang, x.clone())
            if rows >= 128 and (torchao := peers.torchao(colwise)):  # each takes seconds to compile
                torch.compiler.reset()
                calls[PEERS[1]] = functools.partial(
                    torch.compile(torchao, dynamic=False), x.clone()
                )
            rounds = args.rounds * (8 if rows * k < 2**22 else 1)  # CUPTI ticks every 32 ns
            results = bench.bench(subject, (rows, k), rounds, workload, calls)
            if args.ledger:
                ledger.append(args.ledger, results)
            times = {each.implementation: f"{each.microseconds:.2f}" for each in results}
            floor = f"{results[0].floor_microseconds:.2f}"
            row(
                f"fwd {sides}",
                f"{rows} x {k}",
                times[ledger.OURS],
                floor,
                *(times.get(n, "") for n in PEERS),
            )


def scaled(device, args):
    shapes = args.shape or gated_act.shapes("", device)
    title = "Time with 32-blocks scaled by 2^-8 to 2^8, over the time on unit normals"
    heading(title, "Form", *(f"{rows} x {k}" for rows, k in shapes))
    for form in current_table().matching("gated_act.mxfp8_[fb]wd_*"):
        ratios = []
        for each in shapes:
            work = gated_act.workload(form, each, device)
            binding = cake_jit.load(form, device, work.size)
            inputs = [work.inputs, list(map(scale_blocks, work.inputs))]
            calls = [functools.partial(binding, *each, *work.outputs) for each in inputs]
            plain, spread = timer.time_calls(calls, device, args.rounds)
            ratios.append(f"{spread.microseconds / plain.microseconds:.3f}")
        row(form, *ratios)


def scale_blocks(tensor):
    if tensor is None:
        return None
    blocks = tensor.view(-1, 32)
    exponents = torch.randint(-8, 9, (len(blocks), 1), device=tensor.device)
    return (blocks * torch.exp2(exponents).bfloat16()).view(tensor.shape)


def host(device, args):
    x = normal(128, 128, device)
    grad = x[:, :128].contiguous()
    forward, backward = (
        cake_jit.silu_and_mul_mxfp8_quantize,
        cake_jit.silu_and_mul_mxfp8_quantize_backward,
    )
    row_out, both_out = forward(x), backward(x, grad, colwise=True)
    calls = {
        "`F.silu`": lambda: torch.nn.functional.silu(x),
        "`torch.empty`": lambda: torch.empty((128, 128), dtype=torch.uint8, device=device),
        "forward row, `out=`": lambda: forward(x, out=row_out),
        "forward row, two outputs allocated": lambda: forward(x),
        "backward both, `out=`": lambda: backward(x, grad, colwise=True, out=both_out),
        "backward both, four outputs allocated": lambda: backward(x, grad, colwise=True),
    }
    if device.type == "cuda" and (sglang := peers.sglang()):
        calls["SGLang, two outputs allocated"] = lambda: sglang(x)
    heading("Host time at 128 x 128", "Call", "Microseconds")
    for name, microseconds in host_times(calls, device, args.rounds).items():
        row(name, f"{microseconds:.1f}")


def first(device, args):
    heading("First call in a new process, forward row", "Implementation", "Seconds")
    for name in ["cake_jit", *(["torch.compile"] if peers.torchao(False) else [])]:
        with tempfile.TemporaryDirectory() as folder:
            caches = ("CAKE_JIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            environment = {**os.environ, **dict.fromkeys(caches, folder), "CAKE_JIT_PREBUILT": ""}
            command = [sys.executable, __file__, "--device", str(device), "--first-call", name]
            for state in ("empty", "warm") if name == "cake_jit" else ("empty",):
                seconds = float(subprocess.check_output(command, env=environment).split()[-1])
                row(f"{name}, {state} cache", f"{seconds:.3f}")


def first_call(name, device):
    x = normal(128, 128, device)
    function = torch.compile(peers.torchao(False)) if name == "torch.compile" else None
    start = time.perf_counter()
    (function or cake_jit.silu_and_mul_mxfp8_quantize)(x)
    torch.get_device_module(device).synchronize()
    print(time.perf_counter() - start)


def main():
    parts = {part.__name__: part for part in (host, kernels, scaled, first)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--shape", action="append", type=shape, metavar="MxK")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--ledger", type=Path, help="add the kernels' times to this file")
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    device = torch.empty(1, device=args.device).device
    if args.first_call:
        first_call(args.first_call, device)
        return
    print(f"{bench.hardware(device)}, {target_of(device).arch}, torch {torch.__version__}")
    print(timer.method(device))
    # Host time comes first: launches stay slower once CUPTI has been attached.
    for name in parts:
        if name in (args.part or parts):
            parts[name](device, args)


if __name__ == "__main__":
    main()
