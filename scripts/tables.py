"""What the benchmark scripts share: their command line, Markdown tables and host timing."""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import torch

from cake_jit.tuning import bench, timer

STORE = Path(__file__).parents[1] / "docs/layers.json"

_printed = []  # the tables of the part that is running


def row(*cells):
    line = " | ".join(map(str, cells))
    _printed[-1].append(line)
    print(f"| {line} |", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    _printed.append([])
    row(*columns)
    print("| --- |" + " ---: |" * (len(columns) - 1))


def micro(microseconds):
    return f"{microseconds:.{1 if microseconds < 100 else 0}f}"


def gpu_times(calls, device, rounds):
    """Microseconds by name, for the calls that are not None."""
    calls = {name: call for name, call in calls.items() if call}
    timings = timer.time_calls(list(calls.values()), device, rounds)
    return {name: timing.microseconds for name, timing in zip(calls, timings, strict=True)}


def beside(times, name, ours="cake_jit"):
    """A peer's time, and how many times as fast cake_jit is."""
    return f"{micro(times[name])} ({times[name] / times[ours]:.2f}x)" if name in times else ""


def host_times(calls, device, rounds, repeats=200):
    """Microseconds by name. There are too few repeats to fill the launch queue."""
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def new_parser(description, parts, rounds):
    parser = argparse.ArgumentParser(description=description)
    names = [part.__name__ for part in parts]
    parser.add_argument("--part", action="append", choices=names, help="default: all")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--save", action="store_true", help="store the tables for update_docs.py")
    return parser


def run(parts, args, source, *arguments):
    """Runs the chosen parts in order. `source` names the hardware and the method."""
    print(source)
    for part in parts:
        if not args.part or part.__name__ in args.part:
            _printed.clear()
            part(*arguments)
            gc.collect()
            if args.save:
                stored = json.loads(STORE.read_text())
                script = Path(part.__code__.co_filename).stem
                stored[f"{script}.{part.__name__}"] = {"source": source, "tables": _printed}
                STORE.write_text(json.dumps(stored, indent=1) + "\n")


def main(description, *parts):
    """Host time goes first among the parts: CUPTI slows launches for good."""
    parser = new_parser(description, parts, rounds=15)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    device = torch.empty(1, device="cuda").device
    source = f"{bench.hardware(device)}, torch {torch.__version__}: {timer.method(device)}"
    run(parts, args, source, device, args.rounds)
