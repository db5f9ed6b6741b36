"""Times a form's route beside the floor."""

from collections.abc import Mapping

import torch

from cake_jit.jit import host
from cake_jit.jit.kernel_hash import kernel_hash
from cake_jit.jit.program import Program
from cake_jit.ops.workload import Shape, Workload, spell_shape
from cake_jit.routing.devices import target_of
from cake_jit.routing.record import TORCH
from cake_jit.routing.table import current_table
from cake_jit.tuning import ledger, race, timer
from cake_jit.tuning.ledger import Measurement
from cake_jit.tuning.subject import Subject
from cake_jit.tuning.timer import Call, Timing


def subject_of(form: str, device: torch.device) -> Subject:
    return Subject(current_table().family_of(form), form, device)


def bench(
    subject: Subject,
    shape: Shape,
    rounds: int,
    workload: Workload | None = None,
    peers: Mapping[str, Call] = {},
) -> list[Measurement]:
    """Each peer's measurement, then the route's."""
    target, workload = target_of(subject.device), workload or subject.workload(shape)
    spans = current_table().spans(subject.form, target.arch, subject.options)
    program = spans.at(workload.size).program
    if program is None:
        subject.check_torch(workload)
    ours = race.call_of(program, workload, subject.device)
    calls: list[Call] = [timer.copy_of(workload.bytes_moved, subject.device), *peers.values(), ours]
    floor, *timings = timer.time_calls(calls, subject.device, rounds)
    runners: list[Program | str] = [*peers, program or TORCH]
    return [
        measurement(subject, shape, workload, runner, timing, floor)
        for runner, timing in zip(runners, timings, strict=True)
    ]


def measurement(
    subject: Subject,
    shape: Shape,
    workload: Workload,
    runner: Program | str,
    timing: Timing,
    floor: Timing,
) -> Measurement:
    """`runner` is a program of ours, or the name of PyTorch's way or of a peer."""
    program = runner if isinstance(runner, Program) else None
    name = program.form if program else str(runner)
    return Measurement(
        operation=subject.form,
        workload=spell_shape(shape),
        dtype=workload.dtype,
        options=subject.options,
        hardware=hardware(subject.device),
        arch=target_of(subject.device).arch,
        implementation=ledger.OURS if name == subject.form else name,
        hash=program.hash if program else "",
        kernel_hash=kernel_hash(program) if program else "",
        params=program.params if program else {},
        size=workload.size,
        bytes=workload.bytes_moved,
        microseconds=round(timing.microseconds, 3),
        spread=round(timing.spread, 4),
        floor_microseconds=round(floor.microseconds, 3),
        method=timer.method(subject.device),
    )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{host.cpu_name()} ({host.cpu_level()}), {torch.get_num_threads()} threads"
