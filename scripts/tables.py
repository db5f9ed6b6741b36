"""What the benchmark scripts share: their command line, Markdown tables and host timing."""

import argparse
import statistics
import time

import torch

from cake_jit.tuning import bench, timer


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row("---", *["---:"] * (len(columns) - 1))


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


def main(description, *parts):
    """Runs the chosen parts in order. Host time goes first: CUPTI slows launches for good."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--part", action="append", choices=by_name, help="default: all")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    device = torch.empty(1, device="cuda").device
    print(f"{bench.hardware(device)}, torch {torch.__version__}: {timer.method(device)}")
    for name, part in by_name.items():
        if name in (args.part or by_name):
            part(device, args.rounds)
