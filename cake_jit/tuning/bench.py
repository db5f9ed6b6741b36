"""Times a form's routed program beside the floor."""

import functools
from dataclasses import dataclass

import torch

from cake_jit.jit import host
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind
from cake_jit.routing.table import current_table
from cake_jit.tuning import timer
from cake_jit.tuning.workload import Shape, workloads_of


@dataclass(frozen=True)
class Result:
    form: str
    shape: Shape
    hash: str
    microseconds: float
    spread: float
    gigabytes_per_second: float
    floor_microseconds: float
    share_of_floor: float


def bench(form: str, shape: Shape, device: torch.device, rounds: int) -> Result:
    target = target_of(device)
    workload = workloads_of(form).workload(form, shape, device)
    program = current_table().spans(form, target.arch, {}).at(workload.size).program
    call = functools.partial(bind(program, target), *workload.arguments)
    ours, floor = timer.time_calls(
        [call, timer.copy_of(workload.bytes_moved, device)], device, rounds
    )
    return Result(
        form,
        shape,
        program.hash,
        *ours,
        workload.bytes_moved / ours.microseconds / 1000,
        floor.microseconds,
        floor.microseconds / ours.microseconds,
    )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{host.cpu_name()} ({host.cpu_level()}), {torch.get_num_threads()} threads"
