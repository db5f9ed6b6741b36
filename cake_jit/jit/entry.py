"""A cache entry: a binary, its sources and its build log, under a manifest that lists them."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cake_jit.errors import os_errors_as, suppress_os_errors
from cake_jit.jit import folders

FORMAT_VERSION = 1
BUILD_DIGITS = 12
BUILD_NAME = re.compile(f"[0-9a-f]{{{BUILD_DIGITS}}}")
MANIFEST = "manifest.json"
LOG = "build.log"

_MAX_MANIFEST_BYTES = 1 << 20
_FIELDS = {
    **dict.fromkeys(["arch", "hash", "name", "binary", "compiler"], str),
    **dict.fromkeys(["options", "params", "needs", "files"], dict),
    **dict.fromkeys(["sources", "flags"], list),
}


class UnusableEntry(Exception):
    """An entry that is sound, but not for this process."""


class CorruptEntry(UnusableEntry):
    """An entry that nobody should load."""


class Entry(NamedTuple):
    folder: Path
    manifest: Mapping[str, Any]
    identity: tuple[int, int] | None

    def is_gone(self) -> bool:
        """Whether it has been pruned, and perhaps built anew, since it was opened."""
        return identity_of(self.folder) != self.identity

    @property
    def binary(self) -> Path:
        return self.folder / str(self.manifest["binary"])

    @property
    def cuda_release(self) -> tuple[int, ...]:
        return cuda_release_of(self.manifest["compiler"])

    def read(self, name: str, counts_as_use: bool = False) -> bytes:
        """One of the entry's files, checked against the manifest."""
        data = _read(self.folder / name, opener=None if counts_as_use else _open_unnoticed)
        if hashlib.sha256(data).hexdigest() != self.manifest["files"].get(name):
            raise CorruptEntry(f"{name} does not match the manifest")
        return data


def cuda_release_of(compiler: str) -> tuple[int, ...]:
    """Reads a manifest's `compiler`, such as `nvrtc 12.8`. Empty for a host compiler."""
    name, _, release = compiler.partition(" ")
    return tuple(map(int, re.findall(r"\d{1,4}", release))) if name in ("nvrtc", "nvcc") else ()


def identity_of(folder: Path) -> tuple[int, int] | None:
    with suppress_os_errors():
        status = folder.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def open_entry(folder: Path) -> Entry:
    """Reads the manifest of `<arch>/<hash>/<build>`. `checked` reads the rest."""
    identity = identity_of(folder)
    try:
        manifest = json.loads(_read(folder / MANIFEST, _open_unnoticed, _MAX_MANIFEST_BYTES))
    except (ValueError, RecursionError):
        manifest = None
    if not isinstance(manifest, dict) or type(manifest.get("version")) is not int:
        raise CorruptEntry(f"{MANIFEST} is damaged")
    if manifest["version"] > FORMAT_VERSION:
        raise UnusableEntry(f"it has format version {manifest['version']}, from a newer cake_jit")
    if manifest.get("checksum") != _checksum(manifest) or not _is_well_formed(manifest):
        raise CorruptEntry(f"{MANIFEST} is damaged")
    if (manifest["arch"], manifest["hash"]) != folder.parts[-3:-1]:
        raise CorruptEntry(f"it holds {manifest['hash']} for {manifest['arch']}")
    return Entry(folder, manifest, identity)


def checked(folder: Path) -> Entry:
    """The entry in `folder`, if it is whole and no other user could have replaced it."""
    entry = open_entry(folder)
    with os_errors_as(UnusableEntry, "it cannot be read"):
        if reason := folders.distrust(folder):
            raise CorruptEntry(reason)
    for name in entry.manifest["files"]:
        entry.read(name)
    return entry


def fault_of(folder: Path) -> UnusableEntry | None:
    try:
        checked(folder)
    except UnusableEntry as error:
        return error
    return None


def seal(folder: Path, names: list[str], fields: Mapping[str, Any]) -> None:
    """Writes the manifest of a finished build, and takes write access away from other users."""
    files = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
    manifest = {"version": FORMAT_VERSION, **fields, "files": files}
    manifest["checksum"] = _checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    for path in (folder, *folder.rglob("*")):
        if (mode := path.stat().st_mode) & stat.S_IWOTH:
            path.chmod(stat.S_IMODE(mode) & ~stat.S_IWOTH)


def _checksum(manifest: Mapping[str, Any]) -> str:
    fields = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _is_well_formed(manifest: Mapping[str, Any]) -> bool:
    return (
        all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
        and manifest["binary"] in manifest["files"]
        and not any(name.startswith("/") or ".." in name.split("/") for name in manifest["files"])
    )


def _open_unnoticed(path: str, flags: int) -> int:
    """Leaves the access time, by which `cache prune` knows when an entry was last loaded."""
    try:
        return os.open(path, flags | os.O_NOATIME)
    except PermissionError:  # only a file's owner may
        return os.open(path, flags)


def _read(path: Path, opener: Callable[[str, int], int] | None, limit: int = -1) -> bytes:
    with os_errors_as(UnusableEntry, f"{path.name} cannot be read"):
        try:
            with open(path, "rb", opener=opener) as file:
                if os.fstat(file.fileno()).st_mode & stat.S_IWOTH:
                    raise CorruptEntry(f"any user can write to {path.name}")
                return file.read(limit)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise CorruptEntry(f"{path.name} is missing") from None
