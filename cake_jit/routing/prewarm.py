"""Building, and loading, before the first call."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cake_jit import settings
from cake_jit.errors import ToolchainError
from cake_jit.jit import arch as archs
from cake_jit.jit import cache
from cake_jit.jit.family import Value
from cake_jit.jit.program import Unit
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind
from cake_jit.routing.selection import Forms, Records, programs_of, select, served, units_of
from cake_jit.routing.table import current_table

if TYPE_CHECKING:
    from cake_jit.jit.build import Progress
    from cake_jit.routing.devices import Device


@dataclass(frozen=True)
class Prewarmed:
    """The entries that `prewarm` built and those that it found, each as `<arch>/<hash>`."""

    built: tuple[str, ...]
    cached: tuple[str, ...]


def prewarm(
    arch: str | Iterable[str],
    forms: Forms = "*",
    record: Records = None,
    *,
    check: bool = False,
    jobs: int | None = None,
    **options: Value,
) -> Prewarmed:
    """Builds every size route of the chosen forms into the cache. Needs no GPU, and no torch.

    Args:
        arch: Architectures, as a list or as text such as `"9.0 10.0"`.
        forms: Globs of form names. The forms that they need are taken too.
        record: Usage records. The forms and options are then chosen from their lines.
        check: Build nothing, and raise `NotPrebuiltError` if anything is missing.
        jobs: How many compilers to run at once. By default, what the machine allows.
        options: Set for the forms that have them.
    """
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise ValueError(f"jobs must be a positive integer, got {jobs!r}")
    units = units_of(select(forms, record, options), archs.parse_list(arch))
    return prewarm_units(units, check, jobs)


def prewarm_units(
    units: Sequence[Unit], check: bool, jobs: int | None, progress: Progress | None = None
) -> Prewarmed:
    majors = {
        arch: _chosen_cuda(arch, check) for arch in dict.fromkeys(unit.arch for unit in units)
    }
    lookups = {unit: cache.look_up(unit, majors[unit.arch]) for unit in units}
    missing = {
        unit: rejected
        for unit, (entry, rejected) in lookups.items()
        if entry is None or (not check and cache.is_superseded(entry))
    }
    if missing and check:
        raise cache.not_prebuilt(missing, units)
    built = set()

    def settled(unit: Unit, here: bool) -> None:
        if here:
            built.add(unit)
        if progress:
            progress(unit, here)

    for unit in units:
        if unit not in missing:
            settled(unit, False)
    if missing:
        from cake_jit.jit.build import build  # a full cache does without its imports

        build(list(missing), jobs, settled)
    names = {unit: f"{unit.arch}/{unit.hash}" for unit in units}
    return Prewarmed(
        tuple(name for unit, name in names.items() if unit in built),
        tuple(name for unit, name in names.items() if unit not in built),
    )


def warmup(device: Device, forms: Forms = "*", record: Records = None, **options: Value) -> None:
    """Registers the ops, and builds and loads every size route of the chosen forms.

    After it, no call of those forms on `device` compiles or loads anything. The other arguments are
    those of `prewarm`.
    """
    target = target_of(device)
    uses = select(forms, record, options)
    cache.obtain(units_of(uses, [target.arch]))
    for use in served(uses, target.arch):
        if ops := current_table().family_of(use.form).ops:
            importlib.import_module(ops)
    for program in programs_of(uses, target.arch):
        bind(program, target)


def _chosen_cuda(arch: str, check: bool) -> int | None:
    """The CUDA release of a compiler that the user named, to serve hosts with an older driver."""
    named = settings.variable("CAKE_JIT_NVRTC") or settings.variable("CAKE_JIT_COMPILER")
    if not named or not arch.startswith("sm_"):
        return None
    from cake_jit.jit.compilers import find_cuda_compiler

    try:
        return find_cuda_compiler(arch).version[0]
    except ToolchainError:
        if check and settings.flag("CAKE_JIT_NO_COMPILE"):
            return None  # an image may keep the variables of its build stage, and no compiler
        raise
