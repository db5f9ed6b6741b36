"""Times the losses of post-training in BF16 with their backward, beside Liger's and TRL's."""

import argparse
import contextlib
import functools
import importlib.util
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from liger_kernels import post_training

import cake_jit
from cake_jit import losses
from cake_jit.ops.benchmark import external
from cake_jit.ops.workload import normals
from cake_jit.tuning import bench, ledger, timer

PARTS = ["linear_log_probs", "grpo", "distillation", "dpo", "kto", "orpo", "cpo", "simpo"]
RECOMPUTE = "cake_jit, recompute"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--part", action="append", choices=PARTS)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--eager-liger", action="store_true", help="spare Liger its torch.compile")
parser.add_argument("--tiny", action="store_true", help="a trial of the script, on the CPU")
parser.add_argument("--ledger", type=Path, help="merge the times into this file")
args = parser.parse_args()
if not (args.tiny or torch.cuda.is_available()):
    parser.error("this needs a GPU, or --tiny")
device = torch.empty(1, device="cpu" if args.tiny else "cuda").device
BATCH, LENGTH, WIDTH, CLASSES = (4, 8, 32, 64) if args.tiny else (8, 1024, 4096, 128256)

torch.manual_seed(0)
batch = post_training.draw(normals(device, torch.bfloat16), BATCH, LENGTH, WIDTH, CLASSES)
hidden, weight, target = batch.hidden, batch.weight, batch.target
ref_hidden, ref_weight = batch.ref_hidden, batch.ref_weight  # the reference is also the teacher
trained = hidden.requires_grad_(), weight.requires_grad_()


def liger(name):
    compiled = not (args.eager_liger or args.tiny)
    if name != "distillation":
        return post_training.liger_loss(name, batch, compiled)
    make = external("liger_kernel.chunked_loss:LigerFusedLinearJSDLoss")
    loss = make(weight_hard_loss=0.0, weight_soft_loss=1.0, compiled=compiled)
    rows, ref_rows = hidden.flatten(0, 1), ref_hidden.flatten(0, 1)
    return loss(rows, weight, ref_rows, ref_weight, target.flatten())


def head_of_trl():
    """With the arguments that its GRPO trainer passes."""
    from trl.kernels import ChunkedLogProbFunction

    # Its backward imports this for ZeRO-3 alone, from a file that needs `datasets` and pandas.
    stand_in = SimpleNamespace(maybe_gather_lm_head_ctx=lambda *_: contextlib.nullcontext())
    sys.modules.setdefault("trl.trainer.utils", stand_in)
    inputs = hidden.flatten(0, 1), weight, None, target.flatten()
    outputs = ChunkedLogProbFunction.apply(
        *inputs, 1.0, min(CLASSES, 32768), None, 1.0, ["entropy"]
    )
    return -outputs[0].mean()


def our_head():
    return -cake_jit.linear_log_probs(hidden, weight, target, extras=["entropy"]).log_probs.mean()


def our_distillation():
    return losses.distillation(hidden, weight, ref_hidden, ref_weight, target, kind="jsd")


def candidates(name):
    """Each returns the loss. Ours is the last."""
    if name == "linear_log_probs":
        peers = {"TRL": head_of_trl} if importlib.util.find_spec("trl") else {}
        return peers | {ledger.OURS: our_head}
    peers = {}
    if importlib.util.find_spec("liger_kernel"):
        peers["Liger, not compiled" if args.eager_liger else "Liger"] = lambda: liger(name)
    if name == "distillation":
        return peers | {ledger.OURS: our_distillation}
    recomputing = functools.partial(post_training.fused, recompute=True)
    return peers | {
        RECOMPUTE: lambda: post_training.loss(name, batch, recomputing),
        ledger.OURS: lambda: post_training.loss(name, batch),
    }


def step(call):
    """The loss, the wall time in microseconds, and the peak memory beyond the inputs."""
    synchronize = torch.get_device_module(device).synchronize
    if not args.tiny:
        torch.cuda.reset_peak_memory_stats()
    held = 0 if args.tiny else torch.cuda.memory_allocated()
    synchronize()
    start = time.perf_counter()
    loss = call()
    torch.autograd.grad(loss, trained)
    synchronize()
    microseconds = (time.perf_counter() - start) * 1e6
    return (
        loss.item(),
        microseconds,
        None if args.tiny else torch.cuda.max_memory_allocated() - held,
    )


def warmed_up(name):
    """The candidates that run, and their losses."""
    torch.compiler.reset()  # Liger's losses share code, and so Dynamo's limit on its graphs
    calls, values = candidates(name), {}
    for who, call in calls.items():
        try:
            values[who] = step(call)[0]
        except Exception as error:  # a peer's code may raise anything
            if who.startswith(ledger.OURS):
                raise
            print(f"{name}, {who} failed: {error!r:.300}", file=sys.stderr)
    return {who: calls[who] for who in values}, values


def measure(name):
    calls, values = warmed_up(name)
    rounds = [{who: step(call) for who, call in calls.items()} for _ in range(args.rounds)]
    lines = bench.with_speedups(
        bench.timed(
            device,
            timer.summary([each[who][1] for each in rounds]),
            method="median wall time",
            implementation=who,
            peak_bytes=rounds[-1][who][2],
            operation=name if name == "linear_log_probs" else f"losses.{name}",
            workload=f"{BATCH * LENGTH}x{WIDTH}x{CLASSES}",
            options={"pass": "training"},
        )
        for who in calls
    )
    for who, line in zip(calls, lines, strict=True):
        figures = [f"{line.microseconds / 1e3:.2f} ms", f"loss {values[who]:.5g}"]
        if line.peak_bytes:
            figures.append(f"{line.peak_bytes / 2**30:.2f} GiB")
        if line.speedup:
            figures.append(f"{line.speedup:.2f} times ours")
        print(f"{name}, {who}: {', '.join(figures)}", flush=True)
    if args.ledger:
        ledger.merge(args.ledger, lines)


for part in args.part or PARTS:
    measure(part)
