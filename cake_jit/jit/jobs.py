"""How many compilers may run at once."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from cake_jit import settings
from cake_jit.errors import ToolchainError, suppress_os_errors

BYTES_PER_JOB = 512 << 20  # the largest step, a binding under g++, peaks at about half of this


def job_limit(system: Path = Path("/")) -> int:
    """The least that the CPU affinity, cgroups, free memory and `MAX_JOBS` allow."""
    limits = [len(os.sched_getaffinity(0))]
    if text := settings.variable("MAX_JOBS"):
        if not text.strip().isdecimal() or int(text) < 1:
            raise ToolchainError(f"MAX_JOBS must be a positive integer, got {text!r}")
        limits.append(int(text))
    if (free_kib := _field(system / "proc/meminfo", "MemAvailable:")) is not None:
        limits.append(free_kib * 1024 // BYTES_PER_JOB)
    for group in _cgroups(system):
        limits += _cpu_limit(group) + _memory_limit(group)
    return max(1, min(limits))


def _cgroups(system: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, under cgroups v1 or v2."""
    for line in _words(system / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            yield system / "sys/fs/cgroup" / controllers / each


def _cpu_limit(group: Path) -> list[int]:
    words = _words(group / "cpu.max") or (
        _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
    )
    limited = len(words) == 2 and all(map(str.isdecimal, words))
    return [math.ceil(int(words[0]) / int(words[1]))] if limited else []


def _memory_limit(group: Path) -> list[int]:
    words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
    if not words or not words[0].isdecimal():
        return []
    # The page cache counts as usage but gives way, so only anonymous memory is taken off.
    used = _field(group / "memory.stat", "anon") or _field(group / "memory.stat", "total_rss") or 0
    return [(int(words[0]) - used) // BYTES_PER_JOB]


def _field(file: Path, name: str) -> int | None:
    words = _words(file)
    return int(words[words.index(name) + 1]) if name in words else None


def _words(file: Path) -> list[str]:
    with suppress_os_errors():
        return os.fsdecode(file.read_bytes()).split()
    return []
