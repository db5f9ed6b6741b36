"""Trims the writable cache, beside running builders and servers.

An entry goes by one rename under its lock, so a reader sees all of it or none. Code that a process
has loaded stays mapped.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cake_jit import locks
from cake_jit.errors import suppress_os_errors
from cake_jit.jit import folders, inventory, scratch
from cake_jit.jit.entry import CorruptEntry
from cake_jit.jit.inventory import Contents, Item

_CORRUPT = "corrupt"
_DAY = 24 * 3600
_UNLOCKED_WORK_SECONDS = _DAY  # with no lock to ask, only age shows that work is abandoned
_LOG_SECONDS = 7 * _DAY
_UNLESS_GONE = contextlib.suppress(FileNotFoundError)
_LOG_NAME = re.compile(rf"{scratch.KEY}\.log")


class Finding(NamedTuple):
    path: Path
    size: int
    reason: str


@dataclass
class Pruner:
    root: Path
    dry_run: bool = False
    removed: list[Finding] = field(default_factory=list)
    spared: list[Finding] = field(default_factory=list)

    def sweep_leftovers(self) -> None:
        """Removes abandoned work, entries that were set aside, and old logs."""
        for folder in inventory.children(self.root / folders.WORK, scratch.NAME):
            self._sweep_work(folder)
        for folder in inventory.children(self.root / folders.CORRUPT, scratch.NAME):
            if self._is_all_ours(folder, contents := inventory.contents_of(folder)):
                self._delete(Finding(folder, contents.size, _CORRUPT))
        for log in (self.root / folders.LOGS).glob("*.log"):
            with _UNLESS_GONE:
                if _LOG_NAME.fullmatch(log.name) and _age(log) > _LOG_SECONDS:
                    self._delete(Finding(log, log.lstat().st_size, "old log"))

    def trim_entries(
        self,
        max_age: float | None = None,
        max_size: int | None = None,
        is_used: Callable[[Item], bool] | None = None,
    ) -> None:
        """Removes corrupt entries, then by each rule that is given."""
        kept, total = [], 0
        for item in inventory.items(self.root):
            contents = item.contents()
            if item.manifest is None and not item.is_corrupt:
                continue  # another release's, or another user's
            reason = None
            if isinstance(item.fault(), CorruptEntry):
                reason = _CORRUPT
            elif max_age is not None and time.time() - contents.last_used > max_age:
                reason = "old"
            elif is_used and not is_used(item):
                reason = "no route uses it"
            if reason is None:
                kept.append((item, contents))
            if reason is None or not self._remove(item, contents, reason):
                total += contents.size
        # Every kernel needs its binding, so bindings go last.
        kept.sort(key=lambda pair: (pair[0].arch == "host", pair[1].last_used))
        for item, contents in kept:
            if max_size is None or total <= max_size:
                break
            if self._remove(item, contents, "over the size limit"):
                total -= contents.size
        if not self.dry_run:
            for parent in inventory.hash_folders(self.root):
                with suppress_os_errors():
                    parent.rmdir()  # if it is empty

    def _lock_if_free(self, key: str) -> contextlib.AbstractContextManager[bool | None]:
        return locks.holding(folders.lock_file(self.root, key), patience=0)

    def _sweep_work(self, folder: Path) -> None:
        name = scratch.NAME.fullmatch(folder.name)
        assert name is not None
        with self._lock_if_free(name["key"]) as held, _UNLESS_GONE:
            is_abandoned = held
            if name["unlocked"] or held is None:
                is_abandoned = _age(folder) > _UNLOCKED_WORK_SECONDS
            if is_abandoned:
                size = inventory.contents_of(folder).size
                self._delete(Finding(folder, size, "left by a killed process"))

    def _remove(self, item: Item, contents: Contents, reason: str) -> bool:
        if not self._is_all_ours(item.folder, contents):
            return False
        key, finding = f"{item.arch}-{item.hash}", Finding(item.folder, contents.size, reason)
        if not self.dry_run:
            with self._lock_if_free(key) as held:
                if held is False:
                    self.spared.append(finding._replace(reason="a builder has its lock"))
                    return False
                if reason == _CORRUPT and item.fault() is None:
                    return False  # rebuilt since it was listed
                with scratch.work_folder(self.root, key, bool(held)) as work, _UNLESS_GONE:
                    item.folder.rename(work / "entry")
        self.removed.append(finding)
        return True

    def _is_all_ours(self, folder: Path, contents: Contents) -> bool:
        if contents.foreign:
            reason = f"it holds {contents.foreign[0]}, which cake_jit did not write"
            self.spared.append(Finding(folder, contents.size, reason))
        return not contents.foreign

    def _delete(self, finding: Finding) -> None:
        if not self.dry_run:
            if finding.path.is_dir():
                shutil.rmtree(finding.path, ignore_errors=True)
            else:
                finding.path.unlink()
        if self.dry_run or not os.path.exists(finding.path):
            self.removed.append(finding)


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime
