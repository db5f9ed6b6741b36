"""Finds entries. A hit takes no lock, writes nothing and starts no process."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings
from cake_jit.errors import BuildError, NotPrebuiltError, ToolchainError
from cake_jit.jit import folders, host
from cake_jit.jit.entry import CorruptEntry, Entry, UnusableEntry, open_entry
from cake_jit.jit.program import Unit
from cake_jit.settings import log

_ATTEMPTS = 4  # a prune can remove an entry between its build and its use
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
        raise UnusableEntry(error.strerror) from None
    entry.verify()
    return entry


def look_up(unit: Unit) -> Lookup:
    """The first build of `unit`, in any cache, that this host can run."""
    rejected = []
    for root in folders.search_path():
        parent = root / unit.arch / unit.hash
        try:
            builds = sorted(os.listdir(parent))
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                rejected.append(f"{parent}: {error.strerror}")
            continue
        for folder in (parent / name for name in builds if not name.startswith(".")):
            try:
                entry = checked(folder)
                if reason := host.unmet(entry.manifest["needs"]):
                    raise UnusableEntry(reason)
                return Lookup(entry, rejected)
            except UnusableEntry as error:
                rejected.append(f"{folder}: {error}")
                if isinstance(error, CorruptEntry) and folder not in _reported and folder.exists():
                    _reported.add(folder)
                    log.warning("ignoring the cache entry %s: %s", folder, error)
    return Lookup(None, rejected)


def obtain(units: Sequence[Unit]) -> list[Entry]:
    """The entries of a program's units, the kernel last. Builds those that are missing."""
    for attempt in range(_ATTEMPTS):
        lookups = [look_up(unit) for unit in units]
        missing = [unit for unit, found in zip(units, lookups, strict=True) if not found.entry]
        if not missing:
            return [found.entry for found in lookups if found.entry]
        rejected = "".join(f"\nPassed over {line}" for each in lookups for line in each.rejected)
        if attempt and rejected and all(found.entry or found.rejected for found in lookups):
            raise ToolchainError(f"{missing[0]} was built, but cannot be used here.{rejected}")
        if settings.flag("CAKE_JIT_NO_COMPILE"):
            raise NotPrebuiltError(
                f"{missing[-1]} is not in any cache, and CAKE_JIT_NO_COMPILE is set. Build it "
                f"with `{_prewarm_command(units[-1])}`, and name that cache in CAKE_JIT_PREBUILT "
                f"or CAKE_JIT_CACHE_DIR.\nSearched: {_searched()}{rejected}"
            )
        _build(missing, rejected)
    raise BuildError(f"{missing[0]} is removed from the cache as fast as it is built")


def _build(units: list[Unit], rejected: str) -> None:
    from cake_jit.jit.build import build  # a hit does without its imports

    errors: list[BuildError | None] = []
    try:
        build(units, None, lambda unit, built, error: errors.append(error))
    except ToolchainError as error:
        raise ToolchainError(f"{error}{rejected}") from None
    for failure in filter(None, errors):
        raise failure


def _prewarm_command(kernel: Unit) -> str:
    words = ["cake-jit", "prewarm", "--arch", kernel.arch, "--form", kernel.name]
    for name, value in kernel.options.items():
        words += ["--option", f"{name}={str(value).lower() if isinstance(value, bool) else value}"]
    return shlex.join(words)


def _searched() -> str:
    return ", ".join(map(str, folders.search_path())) or "nothing, since there is no home folder"
