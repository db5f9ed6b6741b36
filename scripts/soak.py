"""Processes build, load and prune one cache while others are killed at random moments.

It fails if one hangs, if one that was not killed fails, or if a byte is wrong.
"""

import argparse
import collections
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import tvm_ffi  # noqa: F401  (imported once, for every child)

from cake_jit.families.gated_act.workloads import workload
from cake_jit.jit import folders, inventory
from cake_jit.jit.load import load_program
from cake_jit.jit.program import Program
from cake_jit.jit.prune import Pruner
from cake_jit.routing.table import current_table

HANG_SECONDS = 300
CPU = torch.device("cpu")


def work(seed):
    """Loads and checks a few programs, and now and then prunes."""
    generator, table = random.Random(seed), current_table()
    for _ in range(3):
        form = generator.choice(table.matching("gated_act.mxfp8_[fb]wd_*"))
        params = {"tile_cols": generator.choice([64, 256])}
        binding = load_program(Program(table.family_of(form), form, "cpu", {}, params), "cpu", 0)
        case = workload(form, (generator.randint(1, 200), 96), CPU)
        binding(*case.arguments)
        for actual, expected in zip(case.outputs, case.reference(), strict=True):
            if not torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)):
                sys.exit(f"wrong bytes from {form} with {params}")
        if generator.random() < 0.1:
            pruner = Pruner(folders.prepare_cache())
            pruner.sweep_leftovers()
            pruner.trim_entries(max_size=generator.choice([0, 300_000, 600_000]))


def soak(args):
    generator, fork = random.Random(args.seed), multiprocessing.get_context("fork")
    running, tally, to_kill = {}, collections.Counter(), args.kills
    while running or to_kill:
        while to_kill and len(running) < args.processes:
            process = fork.Process(target=work, args=(generator.random(),))
            process.start()
            running[process] = time.monotonic()
        time.sleep(generator.expovariate(1 / args.interval))
        for process, started in list(running.items()):
            if not process.is_alive():
                tally["finished" if process.exitcode == 0 else "failed"] += 1
                del running[process]
            elif time.monotonic() - started > HANG_SECONDS:
                tally["hung"] += 1
                process.kill()
                del running[process]
        if to_kill and running:
            victim = generator.choice(list(running))
            victim.kill()
            victim.join()
            del running[victim]
            outcome = {0: "finished", -9: "killed"}.get(victim.exitcode, "failed")
            tally[outcome] += 1
            to_kill -= outcome == "killed"
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--interval", type=float, default=0.7, help="mean seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--under", type=Path, help="where to make the cache, such as an NFS mount")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=args.under, ignore_cleanup_errors=True) as cache:
        os.environ.update(CAKE_JIT_CACHE_DIR=cache, CAKE_JIT_PREBUILT="", CAKE_JIT_NO_COMPILE="")
        tally = soak(args)
        tally["corrupt"] = sum(item.fault() is not None for item in inventory.items(Path(cache)))
    print(", ".join(f"{tally[n]} {n}" for n in ("killed", "finished", "failed", "hung", "corrupt")))
    return 1 if tally["failed"] or tally["hung"] or tally["corrupt"] or not tally["finished"] else 0


if __name__ == "__main__":
    sys.exit(main())
