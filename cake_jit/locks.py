"""Locks between processes and threads, on a file or a folder."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from cake_jit.errors import reraise_interrupt, suppress_os_errors
from cake_jit.settings import log

REPORT_SECONDS = 10.0

_lockless: set[Path] = set()


@contextlib.contextmanager
def holding(
    path: Path, patience: float = math.inf, task: str = "finish", descriptor: int | None = None
) -> Iterator[bool | None]:
    """Yields True with the lock held, False after `patience` seconds, or None if it cannot lock.

    `task` is what the other holder is doing. Whoever writes to the locked file passes its own
    `descriptor`, since SMB refuses writes through any other.
    """
    with contextlib.ExitStack() as stack:
        held = None
        try:
            if descriptor is None:
                flags = os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                descriptor = os.open(path, flags, 0o664)
                stack.callback(os.close, descriptor)
            stack.callback(_release, descriptor)
            held = _acquire(descriptor, patience, f"another process to {task}; it holds {path}")
        except OSError as error:
            reraise_interrupt(error)
            if path.parent not in _lockless:
                _lockless.add(path.parent)
                log.warning("cannot lock files in %s (%s); going on without", path.parent, error)
        yield held


def _acquire(descriptor: int, patience: float, awaited: str) -> bool:
    start, next_report = time.monotonic(), REPORT_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        waited = time.monotonic() - start
        if waited >= patience:
            return False
        if waited >= next_report:
            log.warning("waited %.0f s for %s", waited, awaited)
            next_report += min(waited, 60)
        time.sleep(0.02)


def _release(descriptor: int) -> None:
    """To close it would not do, since a forked child may have a copy."""
    with suppress_os_errors():
        fcntl.flock(descriptor, fcntl.LOCK_UN)
