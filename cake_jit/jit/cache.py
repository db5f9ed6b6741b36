"""Finds entries. A hit takes no lock, writes nothing and starts no process."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings
from cake_jit.errors import (
    BuildError,
    CakeJitError,
    NotPrebuiltError,
    ToolchainError,
    reraise_interrupt,
)
from cake_jit.jit import folders, host
from cake_jit.jit.choices import assignments
from cake_jit.jit.entry import (
    BUILD_NAME,
    CorruptEntry,
    Entry,
    UnusableEntry,
    identity_of,
    open_entry,
)
from cake_jit.jit.program import HOST, Unit
from cake_jit.settings import log

_ATTEMPTS = 20  # a prune can remove an entry between its build and its use
_reported: set[Path] = set()


class Lookup(NamedTuple):
    entry: Entry | None
    rejected: list[str]  # why each build that was found would not do


def checked(folder: Path) -> Entry:
    """The entry in `folder`, if it is whole and no other user could have replaced it."""
    entry = open_entry(folder)
    try:
        if reason := folders.distrust(folder):
            raise CorruptEntry(reason)
    except OSError as error:
        reraise_interrupt(error)
        raise UnusableEntry(error.strerror) from None
    entry.verify()
    return entry


def look_up(unit: Unit, newest_cuda: int | None = None) -> Lookup:
    """A build of `unit` that this host can run: from the first cache with one, its newest cubin.

    `newest_cuda` also passes over cubins from a later major release than that.
    """
    rejected = []
    for root in folders.search_path():
        parent = root / unit.arch / unit.hash
        try:
            names = sorted(os.listdir(parent))
        except OSError as error:
            reraise_interrupt(error)
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                rejected.append(f"{parent}: {error.strerror}")
            continue
        builds = [parent / name for name in names if BUILD_NAME.fullmatch(name)]
        if len(builds) > 1:
            builds.sort(key=_cuda_release_in, reverse=True)
        for folder in builds:
            identity = identity_of(folder)
            try:
                entry = checked(folder)
                if reason := host.unmet(entry.manifest["needs"], newest_cuda):
                    raise UnusableEntry(reason)
                return Lookup(entry, rejected)
            except UnusableEntry as error:
                if identity is None or identity != identity_of(folder):
                    continue  # pruned under our feet
                rejected.append(f"{folder}: {error}")
                if isinstance(error, CorruptEntry) and folder not in _reported:
                    _reported.add(folder)
                    log.warning("ignoring the cache entry %s: %s", folder, error)
    return Lookup(None, rejected)


def is_superseded(entry: Entry) -> bool:
    """Whether it is a cubin in the writable cache, and a newer NVRTC is now installed."""
    if not entry.cuda_release or entry.folder.parents[2] != folders.writable_cache():
        return False
    from cake_jit.jit import toolkits

    return os.access(entry.folder.parent, os.W_OK) and entry.cuda_release < toolkits.newest_nvrtc()


def obtain(units: Sequence[Unit]) -> list[Entry]:
    """The entry of each unit. Builds those that are missing or superseded, in parallel."""
    may_renew = True
    for _ in range(_ATTEMPTS):
        lookups = {unit: look_up(unit) for unit in units}
        if missing := {unit: found.rejected for unit, found in lookups.items() if not found.entry}:
            refuse_if_forbidden(missing, units)
            _build(missing)
            continue
        entries = {unit: found.entry for unit, found in lookups.items() if found.entry}
        if may_renew and (old := superseded(entries)):
            may_renew = False
            _renew(old)
            continue
        return [entries[unit] for unit in units]
    raise BuildError(f"{units[-1]} is removed from the cache as fast as it is built")


def superseded(entries: Mapping[Unit, Entry]) -> list[Unit]:
    """Those that a call would build again."""
    if settings.flag("CAKE_JIT_NO_COMPILE"):
        return []
    return [unit for unit, entry in entries.items() if is_superseded(entry)]


def refuse_if_forbidden(missing: Mapping[Unit, list[str]], wanted: Sequence[Unit]) -> None:
    if settings.flag("CAKE_JIT_NO_COMPILE"):
        raise not_prebuilt(missing, wanted, ", and CAKE_JIT_NO_COMPILE is set")


def not_prebuilt(
    missing: Mapping[Unit, list[str]], wanted: Sequence[Unit], because: str = ""
) -> NotPrebuiltError:
    """`missing` gives the builds of each unit that were passed over."""
    kernels = [unit for unit in missing if unit.arch != HOST] or [wanted[-1]]
    first = kernels[0] if kernels[0] in missing else next(iter(missing))
    what = f"{first} is" if len(missing) == 1 else f"{first} and {len(missing) - 1} more are"
    commands = "".join(f"\n  {command}" for command in _prewarm_commands(kernels))
    searched = ", ".join(map(str, folders.search_path())) or "nothing, for want of a home folder"
    return NotPrebuiltError(
        f"{what} not in any cache{because}. On a host with a compiler, run{commands}\n"
        f"and name that cache in CAKE_JIT_PREBUILT or CAKE_JIT_CACHE_DIR. Searched {searched}."
        + _passed_over(missing)
    )


def _build(missing: Mapping[Unit, list[str]]) -> None:
    from cake_jit.jit.build import build  # a hit does without its imports

    try:
        build(list(missing))
    except ToolchainError as error:
        raise ToolchainError(f"{error}{_passed_over(missing)}") from None


def _renew(units: Sequence[Unit]) -> None:
    from cake_jit.jit.build import build

    try:
        build(units)
    except CakeJitError as error:
        log.warning("keeping an older build, since the newest NVRTC made none: %s", error)


def _cuda_release_in(folder: Path) -> tuple[int, ...]:
    try:
        return open_entry(folder).cuda_release
    except UnusableEntry:
        return ()


def _passed_over(missing: Mapping[Unit, list[str]]) -> str:
    lines = [line for rejected in missing.values() for line in rejected]
    return "".join(f"\nPassed over {line}" for line in lines[:3])


def _prewarm_commands(kernels: list[Unit]) -> list[str]:
    forms: dict[tuple[str, ...], dict[str, None]] = {}
    for kernel in kernels:
        forms.setdefault((kernel.arch, *assignments(kernel.options)), {})[kernel.name] = None
    commands = []
    for (arch, *options), names in forms.items():
        words = ["cake-jit", "prewarm", "--arch", arch]
        words += [word for name in names for word in ("--form", name)]
        commands.append(
            shlex.join(words + [word for each in options for word in ("--option", each)])
        )
    return commands
