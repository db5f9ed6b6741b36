"""Building, and loading, before the first call."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cake_jit import settings
from cake_jit.errors import ToolchainError
from cake_jit.jit import arch as archs
from cake_jit.jit import cache
from cake_jit.jit.family import Value
from cake_jit.jit.program import Unit
from cake_jit.routing.devices import Device, gpu_name, target_of
from cake_jit.routing.dispatch import bind
from cake_jit.routing.selection import (
    Forms,
    Records,
    Selection,
    programs_of,
    select,
    served,
    units_of,
)
from cake_jit.routing.table import current_table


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
    """Builds every route of the chosen forms, for every GPU model. Needs no GPU, and no torch.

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
    units: Sequence[Unit],
    check: bool,
    jobs: int | None,
    progress: Callable[[Unit, bool], None] = lambda unit, built: None,
) -> Prewarmed:
    majors = {arch: _chosen_cuda(arch, check) for arch in sorted({unit.arch for unit in units})}
    entries, missing = cache.survey(units, majors)
    if missing and check:
        raise cache.not_prebuilt(missing, units)
    was_built: dict[Unit, bool] = {}

    def settled(unit: Unit, built: bool) -> None:
        was_built[unit] = built
        progress(unit, built)

    for unit, entry in entries.items():
        if check or not cache.is_superseded(entry):
            settled(unit, False)
    if wanted := [unit for unit in units if unit not in was_built]:
        from cake_jit.jit.build import build  # a full cache does without its imports

        build(wanted, jobs, settled)
    return Prewarmed(
        built=tuple(f"{unit.arch}/{unit.hash}" for unit in units if was_built[unit]),
        cached=tuple(f"{unit.arch}/{unit.hash}" for unit in units if not was_built[unit]),
    )


def load_all(device: Device, uses: Selection) -> None:
    """Registers the ops of these forms, and builds and loads all their routes for a device."""
    target = target_of(device)
    cache.obtain(units_of(uses, [target.arch], gpu_name(target)))
    for use in served(uses, target.arch):
        if ops := current_table().family_of(use.form).ops:
            importlib.import_module(ops)
    for program in programs_of(uses, target.arch, gpu_name(target)):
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
