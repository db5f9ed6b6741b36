"""The file locks that let one process build an entry while the others wait."""

import contextlib
import inspect
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from cake_jit.jit import folders
from cake_jit.settings import log

REPORT_SECONDS = 10.0
GIVE_UP_SECONDS = 600.0

# Newer filelocks can delete the file or fall back to a lock that outlives a killed holder.
_STRICT: dict[str, Any] = {
    name: value
    for name, value in {"fallback_to_soft": False, "preserve_lock_file": True}.items()
    if name in inspect.signature(filelock.FileLock.__init__).parameters
}
_lockless: set[Path] = set()


@contextlib.contextmanager
def holding(root: Path, key: str, what: object) -> Iterator[None]:
    """Holds the lock of an entry, if it can be had.

    A lock only saves work: builds are private and published by rename, so they are safe without.
    """
    lock = filelock.FileLock(root / folders.LOCKS / f"{key}.lock", **_STRICT)
    try:
        if root not in _lockless:
            _wait_for(lock, what)
    except (OSError, NotImplementedError) as error:
        _lockless.add(root)
        log.warning("cannot lock files in %s (%s), so processes may build twice", root, error)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()


def _wait_for(lock: filelock.BaseFileLock, what: object) -> None:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < GIVE_UP_SECONDS:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=max(REPORT_SECONDS, min(waited, 60)), poll_interval=0.02)
            return
        message = "waited %.0f s for another process to build %s; it holds %s"
        log.warning(message, time.monotonic() - start, what, lock.lock_file)
    log.warning("giving up on %s and building %s here", lock.lock_file, what)
