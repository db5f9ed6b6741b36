"""Lists what a cache holds, whole or not."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cake_jit.errors import suppress_os_errors
from cake_jit.jit import entry, folders

_ARCH_NAME = re.compile(r"host|cpu|sm_\d+a?")
_HASH_NAME = re.compile(r"[0-9a-f]{20}")
# What a build writes, for telling its files from others' where the manifest is lost.
_BUILD_FILE = re.compile(
    r"manifest\.json|build\.log|binding\.so|kernel\.(so|cubin)|src/.+\.(h|hpp|cuh|cc|cpp|cu)"
)


class Contents(NamedTuple):
    size: int
    last_used: float  # as far as the file system records reads
    foreign: list[str]  # files that cake_jit did not write


class Item(NamedTuple):
    """A folder at `<arch>/<hash>/<build>`."""

    folder: Path
    manifest: Mapping[str, Any] | None
    is_corrupt: bool  # judging by its manifest alone

    @property
    def arch(self) -> str:
        return self.folder.parts[-3]

    @property
    def hash(self) -> str:
        return self.folder.parts[-2]

    def contents(self) -> Contents:
        return contents_of(self.folder, self.manifest)

    def fault(self) -> entry.UnusableEntry | None:
        """Reads every file."""
        error = entry.fault_of(self.folder)
        return error if self.folder.exists() else None


def items(root: Path, hash_prefix: str = "") -> Iterator[Item]:
    for parent in hash_folders(root, hash_prefix):
        for folder in children(parent, entry.BUILD_NAME):
            try:
                item = Item(folder, entry.open_entry(folder).manifest, False)
            except entry.UnusableEntry as error:
                item = Item(folder, None, isinstance(error, entry.CorruptEntry))
            if folder.exists():
                yield item


def all_items(hash_prefix: str = "") -> list[Item]:
    return [item for root in folders.search_path() for item in items(root, hash_prefix)]


def hash_folders(root: Path, prefix: str = "") -> Iterator[Path]:
    for arch in children(root, _ARCH_NAME):
        yield from (each for each in children(arch, _HASH_NAME) if each.name.startswith(prefix))


def children(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """The real subfolders with such a name. Links lead to what is not ours."""
    try:
        with os.scandir(folder) as listing:
            return sorted(
                Path(each.path)
                for each in listing
                if name.fullmatch(each.name) and each.is_dir(follow_symlinks=False)
            )
    except (FileNotFoundError, NotADirectoryError):
        return []


def contents_of(folder: Path, manifest: Mapping[str, Any] | None = None) -> Contents:
    size, times, foreign = 0, [], []
    for parent, subfolders, files in os.walk(folder):
        links = [name for name in subfolders if os.path.islink(f"{parent}/{name}")]
        for path in (Path(parent, name) for name in files + links):
            with suppress_os_errors():
                status, name = path.lstat(), str(path.relative_to(folder))
                size += status.st_size
                if name != entry.MANIFEST:  # which does not list itself
                    times += [status.st_atime, status.st_mtime]
                    if not (name in manifest["files"] if manifest else _BUILD_FILE.fullmatch(name)):
                        foreign.append(name)
    return Contents(size, max(times, default=0.0), foreign)
