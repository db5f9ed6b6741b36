"""Runs programs against each other at one shape: first their results, then their times."""

import functools
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from cake_jit.errors import RouteError
from cake_jit.jit.program import Program
from cake_jit.ops.workload import Workload
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind
from cake_jit.routing.record import TORCH
from cake_jit.tuning import timer
from cake_jit.tuning.timer import Call, Timing

Candidate = Program | None  # None is the PyTorch fallback, as in a route

_CHUNK = 1 << 22  # elements held in float64 at once
_GPU_TICK = 0.032  # microseconds; CUPTI resolves no finer
# By device: the seconds that each program gets, the seconds of a flush, and the most rounds.
_EFFORT = {"cuda": (0.008, 1e-4, 81), "cpu": (0.4, 1e-2, 31)}


def name_of(candidate: Candidate) -> str:
    return candidate.hash if candidate else TORCH


def call_of(candidate: Candidate, workload: Workload, device: torch.device) -> Call:
    if candidate:
        return functools.partial(bind(candidate, target_of(device)), *workload.arguments)
    if workload.torch is None:
        raise RouteError(f"the workload of size {workload.size} has no `torch` to time")
    return workload.torch


class Judge:
    """Compares what programs write on a workload with what they must."""

    def __init__(self, workload: Workload, expected: Sequence[Tensor]) -> None:
        self._workload = workload
        self._expected = [
            torch.empty_like(like, dtype=each.dtype).copy_(each)
            for like, each in zip(workload.outputs, expected, strict=True)
        ]

    def accepts(self, program: Program, device: torch.device) -> bool:
        workload, tolerance = self._workload, self._workload.tolerance
        pairs = [
            (_flat(actual), _flat(expected))
            for actual, expected in zip(workload.outputs, self._expected, strict=True)
        ]
        if not tolerance:
            pairs = [(actual.view(torch.uint8), each.view(torch.uint8)) for actual, each in pairs]
        for actual, expected in pairs:  # so that what is left unwritten shows
            if tolerance:
                actual.copy_(_unwritten(actual.dtype, expected))
            else:
                torch.bitwise_not(expected, out=actual)
        workload.restore()
        call_of(program, workload, device)()
        if tolerance:
            return all(_is_close(actual, expected, tolerance) for actual, expected in pairs)
        return all(torch.equal(actual, expected) for actual, expected in pairs)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1])


def _unwritten(dtype: torch.dtype, expected: Tensor) -> Tensor:
    """What marks an element as unwritten: NaN, or an integer half its range from the right one."""
    if dtype.is_floating_point:
        return torch.tensor(math.nan)
    if dtype == torch.bool:
        return expected == 0
    return (expected.long() ^ (-1 << (8 * dtype.itemsize - 1))).to(dtype)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """An infinity in `expected` must be matched, and counts toward neither norm."""
    error = norm = 0.0
    for ours, theirs in zip(actual.split(_CHUNK), expected.split(_CHUNK), strict=True):
        if not ours.is_floating_point() and (ours == _unwritten(ours.dtype, theirs)).any():
            return False
        ours, theirs = ours.double(), theirs.double()
        error = math.hypot(error, (ours - theirs).where(ours != theirs, 0).norm().item())
        norm = math.hypot(norm, theirs.where(theirs.isfinite(), 0).norm().item())
    return math.isfinite(error) and error <= tolerance * norm


def race(
    candidates: Sequence[Candidate], workload: Workload, device: torch.device, rounds: int
) -> tuple[Timing, list[Timing]]:
    """The floor's timing and each candidate's, taken in turns."""
    calls = [call_of(each, workload, device) for each in candidates]
    return timer.time_with_floor(calls, workload.bytes_moved, device, rounds)


def rounds_for(microseconds: float, device: torch.device) -> int:
    """Short calls are the noisiest, and the cheapest to repeat."""
    allowance, flush, most = _EFFORT[device.type]
    return max(7, min(most, int(allowance / (microseconds / 1e6 + flush))))


def noise(timings: Sequence[Timing], rounds: int, device: torch.device) -> float:
    """How far apart, relatively, the medians of two equally fast programs may lie."""
    spread = statistics.median(each.spread for each in timings)
    fastest = min(each.microseconds for each in timings)
    tick = 1.01 * _GPU_TICK / fastest if device.type == "cuda" else 0.0
    return max(2 * spread / math.sqrt(rounds), tick)
