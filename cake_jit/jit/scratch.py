"""The cache's folders that are not entries: work in progress, and corrupt entries set aside."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from cake_jit.jit import folders

KEY = r"(?:host|cpu|sm_\d+a?)-[0-9a-f]{20}"
NAME = re.compile(rf"(?P<key>{KEY})-[0-9a-f]{{16}}(?P<unlocked>-unlocked)?")


@contextlib.contextmanager
def work_folder(root: Path, key: str, locked: bool) -> Iterator[Path]:
    """A private folder on the cache's file system.

    It is named after a lock that its maker holds, so whoever gets that lock knows it is abandoned.
    """
    folder = root / folders.WORK / (_new_name(key) + ("" if locked else "-unlocked"))
    folder.mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def set_aside(root: Path, key: str, entry: Path) -> None:
    folders.make_folder(root / folders.CORRUPT)
    entry.rename(root / folders.CORRUPT / _new_name(key))


def _new_name(key: str) -> str:
    return f"{key}-{os.urandom(8).hex()}"
