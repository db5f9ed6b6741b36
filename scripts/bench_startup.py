"""Times what the host spends: on import, the first call, prewarming and each later call."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from cake_jit.tuning import bench, ledger, timer

TENSORS = """
import torch, cake_jit
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.ones(128, 256, dtype=torch.bfloat16, device=device)
"""
FORWARD = "cake_jit.silu_and_mul_mxfp8_quantize(x{})"
FIRST_CALL = FORWARD.format("") + "; torch.get_device_module(x.device).synchronize()"
PREWARM = "cake_jit.prewarm('9.0 10.0 10.3 10.7', 'gated_act.mxfp8_[fb]wd_*', check={})"
CALLS = {
    "forward row, out=": FORWARD.format(", out=out"),
    "forward row, allocating": FORWARD.format(""),
    "F.silu": "torch.nn.functional.silu(x)",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--no-prewarm", action="store_true", help="skip what needs NVRTC 13.4")
parser.add_argument("--ledger", type=Path, help="merge the times into this file")
args = parser.parse_args()
device = torch.empty(1, device="cuda" if torch.cuda.is_available() else "cpu").device


def measure(operation, name, caches, statement, setup="", repeats=1):
    """Runs `statement` in a new process for each cache."""
    setup = f"import gc; gc.enable()\n{setup}"
    code = f"import timeit; print(timeit.timeit({statement!r}, {setup!r}, number={repeats}))"
    samples = []
    for cache in caches:
        environment = {**os.environ, "CAKE_JIT_CACHE_DIR": str(cache), "CAKE_JIT_PREBUILT": ""}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        seconds = float(subprocess.check_output([sys.executable, "-c", code], env=environment))
        samples.append(seconds / repeats * 1e6)
    fields = {"operation": operation, "workload": name, "method": "median wall time"}
    result = bench.timed(device, timer.summary(samples), **fields)
    print(f"{name}: {result.microseconds:.1f} microseconds", flush=True)
    if args.ledger:
        ledger.merge(args.ledger, [result])


with tempfile.TemporaryDirectory() as folder:
    caches = [Path(folder, str(number)) for number in range(args.rounds)]
    for module in ("torch", "cake_jit"):
        measure("startup", f"import {module}", caches, f"import {module}")
    for state in ("empty", "warm"):
        measure("startup", f"first call, {state} cache", caches, FIRST_CALL, TENSORS)
    for name, call in CALLS.items():  # too few repeats to fill the launch queue
        measure("host", name, caches, call, f"{TENSORS}out = {FORWARD.format('')}; {call}", 500)
    if not args.no_prewarm:
        for name, check in ("prewarm", False), ("prewarm --check", True):
            measure(
                "startup", name, [Path(folder, "all")], "import cake_jit; " + PREWARM.format(check)
            )
