"""Finds entries. A hit takes no lock, writes nothing and starts no process."""

import os
from pathlib import Path
from typing import NamedTuple

from cake_jit.errors import reraise_interrupt
from cake_jit.jit import entry as entries
from cake_jit.jit import folders, host
from cake_jit.jit.entry import CorruptEntry, Entry, UnusableEntry
from cake_jit.jit.program import Unit
from cake_jit.settings import log

_reported: set[Path] = set()


class Lookup(NamedTuple):
    entry: Entry | None
    rejected: list[str]  # why each build that was found would not do


def look_up(unit: Unit, newest_cuda: int | None = None) -> Lookup:
    """A build of `unit` that this host can run: from the first cache with one, its newest cubin.

    `newest_cuda` also passes over cubins from a later major release than that.
    """
    rejected = []
    for root in folders.search_path():
        parent = root / unit.arch / unit.hash
        try:
            names = sorted(filter(entries.BUILD_NAME.fullmatch, os.listdir(parent)))
        except OSError as error:
            reraise_interrupt(error)
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                rejected.append(f"{parent}: {error.strerror}")
            continue
        builds = [parent / name for name in names]
        if len(builds) > 1:
            builds.sort(key=_cuda_release_in, reverse=True)
        for folder in builds:
            identity = entries.identity_of(folder)
            try:
                entry = entries.checked(folder)
                if reason := host.unmet(entry.manifest["needs"], newest_cuda):
                    raise UnusableEntry(reason)
                return Lookup(entry, rejected)
            except UnusableEntry as error:
                if identity is None or identity != entries.identity_of(folder):
                    continue  # pruned under our feet
                rejected.append(f"{folder}: {error}")
                if isinstance(error, CorruptEntry) and folder not in _reported:
                    _reported.add(folder)
                    log.warning("ignoring the cache entry %s: %s", folder, error)
    return Lookup(None, rejected)


def _cuda_release_in(folder: Path) -> tuple[int, ...]:
    try:
        return entries.open_entry(folder).cuda_release
    except UnusableEntry:
        return ()
