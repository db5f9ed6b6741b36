"""Whether calls would work, found without building or writing anything."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cake_jit.errors import ORDINARY, reraise_interrupt
from cake_jit.jit import cache, compilers, folders
from cake_jit.jit.family import Value
from cake_jit.jit.load import check_executable
from cake_jit.jit.program import Unit
from cake_jit.jit.toolchain import recipe_for
from cake_jit.routing.devices import Device, gpu_name, target_of
from cake_jit.routing.selection import Forms, options_in_play, select, units_of
from cake_jit.routing.table import current_table


@dataclass(frozen=True)
class Support:
    """True unless there is a reason why not."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def is_supported(device: Device, form: Forms = "*", **options: Value) -> Support:
    """Whether `form` would run on `device` at every size, from a cache or after a build.

    `form` is a name or a glob. `options` may include arguments of the op that depend on the device
    or on torch, such as `precision`. Raises nothing of its own.
    """
    try:
        target = target_of(device)
        form = current_table().matching(form)
        options = _check_arguments(device, form, options)
        _check(units_of(select(form, None, options), [target.arch], gpu_name(target)))
    except ORDINARY as error:
        reraise_interrupt(error)
        return Support(str(error) or type(error).__name__)
    return Support()


def _check_arguments(
    device: Device, forms: Sequence[str], given: Mapping[str, Value]
) -> dict[str, Value]:
    """Checks those of `given` that a family declares as its op's arguments. Returns the rest."""
    options = dict(given)
    for family in dict.fromkeys(map(current_table().family_of, options_in_play(forms))):
        for name in family.arguments.keys() & given.keys():
            pkgutil.resolve_name(family.arguments[name])(device, given[name])
            options.pop(name, None)
    return options


def _check(units: Sequence[Unit]) -> None:
    entries, missing, _ = cache.survey_for_call(units)
    for entry in entries.values():
        if entry.binary.suffix == ".so":
            check_executable(entry.folder)
    if not missing:
        return
    root = folders.usable_cache()
    compilers.find_ninja()
    for unit in missing:
        if recipe_for(unit).binary.endswith(".so"):
            check_executable(folders.nearest_existing(root))
