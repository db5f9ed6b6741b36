"""Times calls against each other, in turns, from a cold cache."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from cake_jit.errors import CakeJitError

Call = Callable[[], object]

_CPU_FLUSH_BYTES = 128 << 20
# After one write of four times its size, an H100's L2 has not forgotten the last kernel, which
# moves the next one's time by up to 10%.
_FLUSH_WRITES = 3
_TRACE_ATTEMPTS = 3  # CUPTI now and then drops records
_FLUSH_KERNEL = "FillFunctor<short>"  # no timed call fills int16, so it marks where each begins


class Timing(NamedTuple):
    microseconds: float  # the median
    spread: float  # the interquartile range over the median


def method(device: torch.device) -> str:
    if device.type == "cuda":
        return "median of summed CUPTI kernel time, L2 flushed before each call"
    return "median wall time, caches flushed before each call"


def time_with_floor(
    calls: Sequence[Call], total_bytes: int, device: torch.device, rounds: int
) -> tuple[Timing, list[Timing]]:
    """The floor, which comes first, is a copy that reads and writes `total_bytes` between them."""
    source = torch.randint(256, (total_bytes // 2,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    floor, *timings = time_calls([lambda: target.copy_(source), *calls], device, rounds)
    return floor, timings


def time_calls(calls: Sequence[Call], device: torch.device, rounds: int) -> list[Timing]:
    """Each round runs every call once, so that drift in clocks or load hits all alike."""
    for call in calls:
        call()
    order = balanced_order(len(calls), rounds)
    sequence = [calls[index] for index in order]
    samples = _gpu_samples(sequence, device) if device.type == "cuda" else _cpu_samples(sequence)
    by_call: list[list[float]] = [[] for _ in calls]
    for index, sample in zip(order, samples, strict=True):
        by_call[index].append(sample)
    return [summary(each) for each in by_call]


def balanced_order(count: int, rounds: int) -> list[int]:
    """The rows of a Williams square, so that a call follows each other call about as often.

    What ran before changes a call's time: it may leave the GPU at its power limit, or lines in the
    L2 that no flush evicts.
    """
    zigzag = [(i + 1) // 2 if i % 2 else -(i // 2) for i in range(count)]  # 0, 1, -1, 2, ...
    order: list[int] = []
    for round_ in range(rounds):
        row = [(each + round_ // 2) % count for each in zigzag]
        order += row if round_ % 2 == 0 else reversed(row)
    return order


def summary(samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples * 2, method="inclusive")
    return Timing(median, (high - low) / median if median else 0.0)


def _cpu_samples(sequence: list[Call]) -> list[float]:
    flush = torch.empty(_CPU_FLUSH_BYTES, dtype=torch.uint8)
    samples = []
    for call in sequence:
        flush.add_(1)
        start = time.perf_counter()
        call()
        samples.append((time.perf_counter() - start) * 1e6)
    return samples


def _gpu_samples(sequence: list[Call], device: torch.device) -> list[float]:
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    flush = torch.empty(4 * l2_bytes // 2, dtype=torch.int16, device=device)
    for _ in range(_TRACE_ATTEMPTS):
        runs = itertools.groupby(_trace(sequence, flush), lambda event: _FLUSH_KERNEL in event[0])
        samples = [
            sum(duration for _, duration in run) / 1000 for is_flush, run in runs if not is_flush
        ]
        if len(samples) == len(sequence) and all(samples):
            return samples
    raise CakeJitError(
        f"CUPTI traced {sum(map(bool, samples))} of {len(sequence)} calls; is another profiler on?"
    )


def _trace(sequence: list[Call], flush: torch.Tensor) -> list[tuple[str, int]]:
    """The name and duration of all that the GPU ran, in order.

    A kernel that starts early, and waits, is counted from the end of the one before it.
    """
    torch.cuda.synchronize(flush.device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # advice on profiling in cycles
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for call in sequence:
                for _ in range(_FLUSH_WRITES):
                    flush.fill_(1)
                call()
            torch.cuda.synchronize(flush.device)
    assert trace.profiler is not None
    events = [
        event
        for event in trace.profiler.kineto_results.events()
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]
    events.sort(key=lambda event: event.start_ns())
    ends = itertools.accumulate((event.end_ns() for event in events), max, initial=0)
    return [
        (event.name(), end - max(event.start_ns(), previous))
        for event, (previous, end) in zip(events, itertools.pairwise(ends), strict=True)
    ]
