"""Runs programs against each other at one shape: first their bytes, then their times."""

import functools
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from cake_jit.jit.program import Program
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind
from cake_jit.tuning import timer
from cake_jit.tuning.timer import Timing
from cake_jit.tuning.workload import Workload

_GPU_TICK = 0.032  # microseconds; CUPTI resolves no finer
# By device: the seconds that each program gets, the seconds of a flush, and the most rounds.
_EFFORT = {"cuda": (0.008, 1e-4, 81), "cpu": (0.4, 1e-2, 31)}


class Judge:
    """Compares what programs write on a workload with what they must."""

    def __init__(self, workload: Workload, expected: Sequence[Tensor]) -> None:
        self._workload = workload
        pairs = zip(workload.outputs, expected, strict=True)
        self._expected = [_memory(torch.empty_like(like).copy_(each)) for like, each in pairs]

    def accepts(self, program: Program, device: torch.device) -> bool:
        written = [_memory(output) for output in self._workload.outputs]
        for actual, expected in zip(written, self._expected, strict=True):
            torch.bitwise_not(expected, out=actual)  # so that a byte left unwritten shows
        bind(program, target_of(device))(*self._workload.arguments)
        return all(map(torch.equal, written, self._expected))


def _memory(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def race(
    programs: Sequence[Program], workload: Workload, device: torch.device, rounds: int
) -> tuple[Timing, list[Timing]]:
    """The floor's timing and each program's, taken in turns."""
    target = target_of(device)
    calls = [functools.partial(bind(each, target), *workload.arguments) for each in programs]
    floor, *timings = timer.time_calls(
        [timer.copy_of(workload.bytes_moved, device), *calls], device, rounds
    )
    return floor, timings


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
