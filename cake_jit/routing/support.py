"""Whether calls would work, found without building or writing anything."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cake_jit.jit import cache, compilers, folders
from cake_jit.jit.family import Value
from cake_jit.jit.load import check_executable
from cake_jit.jit.program import Unit
from cake_jit.jit.toolchain import recipe_for
from cake_jit.routing.devices import target_of
from cake_jit.routing.selection import Forms, select, units_of

if TYPE_CHECKING:
    from cake_jit.routing.devices import Device


@dataclass(frozen=True)
class Support:
    """True unless there is a reason why not."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def is_supported(device: Device, form: Forms = "*", **options: Value) -> Support:
    """Whether `form` would run on `device` at every size, from a cache or after a build.

    `form` is a name or a glob. Never raises.
    """
    try:
        arch = target_of(device).arch
        _check(units_of(select(form, None, options), [arch]))
    except Exception as error:
        return Support(str(error) or type(error).__name__)
    return Support()


def _check(units: Sequence[Unit]) -> None:
    missing = {}
    for unit in units:
        entry, rejected = cache.look_up(unit)
        if entry is None:
            missing[unit] = rejected
        elif entry.binary.suffix == ".so":
            check_executable(entry.folder)
    if not missing:
        return
    cache.refuse_if_forbidden(missing, units)
    root = folders.usable_cache()
    compilers.find_ninja()
    for unit in missing:
        if recipe_for(unit).binary.endswith(".so"):
            check_executable(folders.nearest_existing(root))
