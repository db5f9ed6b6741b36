"""Gives the entries of units: from a cache, or after a build where that is allowed."""

import os
import shlex
from collections.abc import Mapping, Sequence

from cake_jit import settings
from cake_jit.errors import BuildError, CakeJitError, NotPrebuiltError, ToolchainError
from cake_jit.jit import folders
from cake_jit.jit.choices import assignments
from cake_jit.jit.entry import Entry
from cake_jit.jit.lookup import look_up
from cake_jit.jit.program import HOST, Unit
from cake_jit.settings import log

Missing = Mapping[Unit, list[str]]  # with why each build of it was passed over

_ATTEMPTS = 20  # a prune can remove an entry between its build and its use


def obtain(units: Sequence[Unit]) -> list[Entry]:
    """The entry of each unit. Builds those that are missing or superseded, in parallel."""
    may_renew = True
    for _ in range(_ATTEMPTS):
        entries, missing, superseded = survey_for_call(units)
        if not missing and not (may_renew and superseded):
            return [entries[unit] for unit in units]
        from cake_jit.jit.build import build  # a hit does without its imports

        if missing:
            try:
                build(list(missing))
            except ToolchainError as error:
                raise ToolchainError(f"{error}{_passed_over(missing)}") from None
        else:
            may_renew = False
            try:
                build(superseded)
            except CakeJitError as error:
                log.warning("keeping an older build, since the newest NVRTC made none: %s", error)
    raise BuildError(f"{units[-1]} is removed from the cache as fast as it is built")


def survey(
    units: Sequence[Unit], newest_cuda: Mapping[str, int | None] = {}
) -> tuple[dict[Unit, Entry], Missing]:
    """`newest_cuda` is by architecture."""
    lookups = {unit: look_up(unit, newest_cuda.get(unit.arch)) for unit in units}
    entries = {unit: found.entry for unit, found in lookups.items() if found.entry}
    return entries, {unit: lookups[unit].rejected for unit in units if unit not in entries}


def survey_for_call(units: Sequence[Unit]) -> tuple[dict[Unit, Entry], Missing, list[Unit]]:
    """Adds the units that a call would build again. Raises if it may not build what is missing."""
    entries, missing = survey(units)
    if not settings.flag("CAKE_JIT_NO_COMPILE"):
        return entries, missing, [unit for unit in entries if is_superseded(entries[unit])]
    if missing:
        raise not_prebuilt(missing, units, ", and CAKE_JIT_NO_COMPILE is set")
    return entries, missing, []


def is_superseded(entry: Entry) -> bool:
    """Whether it is a cubin in the writable cache, and a newer NVRTC is now installed."""
    if not entry.cuda_release or entry.folder.parents[2] != folders.writable_cache():
        return False
    from cake_jit.jit import toolkits

    return os.access(entry.folder.parent, os.W_OK) and entry.cuda_release < toolkits.newest_nvrtc()


def not_prebuilt(missing: Missing, wanted: Sequence[Unit], because: str = "") -> NotPrebuiltError:
    kernels = [unit for unit in missing if unit.arch != HOST] or [wanted[-1]]
    first = kernels[0] if kernels[0] in missing else next(iter(missing))
    what = f"{first} is" if len(missing) == 1 else f"{first} and {len(missing) - 1} more are"
    forms: dict[tuple[str, str], dict[str, None]] = {}  # by the command's other arguments
    for kernel in kernels:
        options = "".join(f" --option {shlex.quote(each)}" for each in assignments(kernel.options))
        forms.setdefault((kernel.arch, options), {})[f" --form {kernel.name}"] = None
    commands = "".join(
        f"\n  cake-jit prewarm --arch {arch}{''.join(names)}{options}"
        for (arch, options), names in forms.items()
    )
    searched = ", ".join(map(str, folders.search_path())) or "nothing, for want of a home folder"
    return NotPrebuiltError(
        f"{what} not in any cache{because}. On a host with a compiler, run{commands}\n"
        f"and name that cache in CAKE_JIT_PREBUILT or CAKE_JIT_CACHE_DIR. Searched {searched}."
        + _passed_over(missing)
    )


def _passed_over(missing: Missing) -> str:
    lines = [line for rejected in missing.values() for line in rejected]
    return "".join(f"\nPassed over {line}" for line in lines[:3])
