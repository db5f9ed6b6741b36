"""Times a form's route beside the floor and its peers."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch

from cake_jit.jit import host
from cake_jit.jit.kernel_hash import kernel_hash
from cake_jit.jit.program import Program
from cake_jit.ops.workload import Function, Shape, Workload, spell_shape
from cake_jit.routing.devices import gpu_name, target_of
from cake_jit.routing.record import TORCH
from cake_jit.routing.table import Route, Table, current_table
from cake_jit.tuning import ledger, race, timer
from cake_jit.tuning.ledger import Measurement
from cake_jit.tuning.peers import Peers
from cake_jit.tuning.subject import Subject
from cake_jit.tuning.timer import Call, Timing


def subject_of(form: str, device: torch.device) -> Subject:
    return Subject(current_table().family_of(form), form, device)


def routed(table: Table, subject: Subject, size: int, rows: int | None) -> Route:
    target = target_of(subject.device)
    return table.spans(subject.form, target.arch, subject.options, gpu_name(target), rows).at(size)


def bench(
    subject: Subject, shape: Shape, rounds: int, peers: Peers | None = None
) -> list[Measurement]:
    """Each peer's measurement, then the route's."""
    device, workload = subject.device, subject.workload(shape)
    program = routed(current_table(), subject, workload.size, workload.rows).program
    if program is None:
        subject.check_torch(workload)

    def bind(peer: Function) -> Call:
        copies = [each.clone() if torch.is_tensor(each) else each for each in workload.inputs]
        return functools.partial(peer, *copies)

    theirs = peers.calls(workload.peers, bind) if peers else {}
    calls = [*theirs.values(), race.call_of(program, workload, device)]
    floor, timings = timer.time_with_floor(calls, workload.bytes_moved, device, rounds)
    runners: list[Program | str] = [*theirs, program or TORCH]
    return with_speedups(
        measurement(subject, shape, workload, runner, timing, floor)
        for runner, timing in zip(runners, timings, strict=True)
    )


def with_speedups(measurements: Iterable[Measurement]) -> list[Measurement]:
    """They are of one run, and ours is the last."""
    *peers, ours = measurements
    for index, peer in enumerate(peers):
        speedup = round(peer.microseconds / ours.microseconds, 4)
        peers[index] = dataclasses.replace(peer, speedup=speedup)
    return [*peers, ours]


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
    return timed(
        subject.device,
        timing,
        floor,
        operation=subject.form,
        workload=spell_shape(shape),
        dtype=workload.dtype,
        options=subject.options,
        implementation=ledger.OURS if name == subject.form else name,
        hash=program.hash if program else "",
        kernel_hash=kernel_hash(program) if program else "",
        params=program.params if program else {},
        size=workload.size,
        rows=workload.rows,
        bytes=workload.bytes_moved,
        flops=workload.flops,
    )


def timed(
    device: torch.device, timing: Timing, floor: Timing | None = None, **fields: Any
) -> Measurement:
    """`fields` say what ran. By default it is ours, in BF16, under the timer's method."""
    usual = {"implementation": ledger.OURS, "dtype": "bfloat16", "method": timer.method(device)}
    fields = usual | fields
    return Measurement(
        hardware=hardware(device),
        arch=target_of(device).arch,
        microseconds=round(timing.microseconds, 3),
        spread=round(timing.spread, 4),
        floor_microseconds=round(floor.microseconds, 3) if floor else None,
        **fields,
    )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    level = "AVX-512" if torch.backends.cpu.get_cpu_capability() == "AVX512" else host.cpu_level()
    return f"{host.cpu_name()} ({level}), {torch.get_num_threads()} threads"
