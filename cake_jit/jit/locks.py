"""The file locks that let one process build an entry while the others wait.

A lock only saves work: builds are private and published by rename, so they are safe without one.
Lock files are never deleted, since that would admit a second holder.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from cake_jit.jit import folders, interrupts
from cake_jit.settings import log

REPORT_SECONDS = 10.0
GIVE_UP_SECONDS = 600.0

_lockless: set[Path] = set()


def lock_file(root: Path, key: str) -> Path:
    return root / folders.LOCKS / f"{key}.lock"


@contextlib.contextmanager
def holding(root: Path, key: str, what: object) -> Iterator[bool]:
    """Waits for the lock of an entry. Yields False where it has to go on without."""
    with _new_lock(root, key) as lock:
        try:
            if root not in _lockless:
                _wait_for(lock, what)
        except OSError as error:
            interrupts.reraise(error)
            _lockless.add(root)
            log.warning("cannot lock files in %s (%s), so processes may build twice", root, error)
        yield lock.is_locked


@contextlib.contextmanager
def holding_if_free(root: Path, key: str) -> Iterator[bool | None]:
    """Yields True with the lock held, False if it is taken, or None if files cannot be locked."""
    with _new_lock(root, key) as lock:
        held: bool | None = True
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            held = False
        except OSError as error:
            interrupts.reraise(error)
            held = None
        yield held


@contextlib.contextmanager
def _new_lock(root: Path, key: str) -> Iterator[filelock.BaseFileLock]:
    # A soft lock would outlive a killed holder.
    lock = filelock.FileLock(lock_file(root, key), fallback_to_soft=False, preserve_lock_file=True)
    try:
        yield lock
    finally:
        with interrupts.suppress_os_errors():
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
