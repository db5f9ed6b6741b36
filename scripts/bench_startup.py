"""Times what a deployment waits for: import, the first call and prewarming. Prints a table."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IMPORT = """
import time
start = time.perf_counter()
import {}
print(time.perf_counter() - start)
"""
FIRST_CALL = """
import time, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.ones(128, 256, dtype=torch.bfloat16, device=device)
start = time.perf_counter()
import cake_jit
cake_jit.silu_and_mul_mxfp8_quantize(x)
torch.get_device_module(device).synchronize()
print(time.perf_counter() - start)
"""
PREWARM = ["-m", "cake_jit", "prewarm", "--arch", "sm_90a,sm_100a,sm_103a,sm_107a"]
PREWARM += ["--form", "gated_act.mxfp8_[fb]wd_*"]


def python(cache, *arguments):
    """What the process prints, and its wall time."""
    environment = {**os.environ, "CAKE_JIT_CACHE_DIR": str(cache), "CAKE_JIT_PREBUILT": ""}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())
    return result.stdout, time.perf_counter() - start


def crowd(cache, count):
    """Adds entries' folders. A hit reads none but its own, so they need hold nothing."""
    arch = next(folder for folder in cache.iterdir() if folder.name.startswith(("sm_", "cpu")))
    for number in range(count):
        (arch / f"{number:020x}" / ("0" * 12)).mkdir(parents=True)
    os.sync()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-prewarm", action="store_true", help="skip what needs NVRTC 13.4")
    args = parser.parse_args()

    def report(name, samples):
        print(f"| {name} | {statistics.median(samples):.4g} |", flush=True)

    def printed(caches, code):
        return [float(python(cache, "-c", code)[0]) for cache in caches]

    with tempfile.TemporaryDirectory() as folder:
        caches = [Path(folder, str(number)) for number in range(max(2, args.rounds))]
        print("| Measure | Seconds |\n| --- | --- |")
        for module in ("torch", "cake_jit"):
            report(f"`import {module}`", printed(caches, IMPORT.format(module)))
        report("First call, empty cache", printed(caches, FIRST_CALL))
        crowd(caches[0], 10_000)
        turns = printed([caches[-1], caches[0]] * 2 * args.rounds, FIRST_CALL)
        report("First call, warm cache", turns[::2])
        report("The same among 10,000 entries", turns[1::2])
        if not args.no_prewarm:
            full = Path(folder, "full")
            report("`prewarm` of six forms for four architectures", [python(full, *PREWARM)[1]])
            report(
                "`prewarm --check` of them", [python(full, *PREWARM, "--check")[1] for _ in caches]
            )


if __name__ == "__main__":
    main()
