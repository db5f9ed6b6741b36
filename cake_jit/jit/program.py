"""Programs: a form's sources with options and params applied, and the hash that names them."""

import functools
import hashlib
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from cake_jit import settings
from cake_jit.errors import RouteError
from cake_jit.jit.choices import literal
from cake_jit.jit.family import Family, Values

CONFIG_HEADER = "config.h"
HOST = "host"  # where bindings are filed: they serve every architecture
HASH_DIGITS = 20

# What toolchain.py asks of each compiler. Change these with its flags, and every hash changes too.
_SETTINGS = {
    "cuda": "c++17, optimized, no fast math, no contraction",
    "cpu": "c++17, optimized, no fast math, no contraction, no traps, openmp",
    HOST: "c++17, tvm-ffi",
}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\r\n]+)"', re.MULTILINE)
_CPP_TYPES = {bool: "bool", int: "int", str: "const char*"}


@dataclass(frozen=True)
class Unit:
    """What one compiler run builds and one cache entry holds."""

    arch: str
    hash: str
    name: str  # a form, or the family of a binding
    sources: tuple[str, ...]  # the file to compile, then the other one of the pair
    files: Mapping[str, bytes] = field(repr=False, compare=False)
    options: Values = field(default_factory=dict, compare=False)
    params: Values = field(default_factory=dict, compare=False)

    @property
    def key(self) -> str:
        return f"{self.arch}-{self.hash}"

    def __str__(self) -> str:
        what = f"the {self.name} binding" if self.arch == HOST else f"{self.name} for {self.arch}"
        return f"{what} ({self.hash})"


class Program:
    """A kernel and binding pair. Its hash is the same on every machine."""

    def __init__(
        self, family: Family, form: str, backend: str, options: Values, params: Values
    ) -> None:
        self.family, self.form, self.backend = family, form, backend
        self.options = family.options_of(form).complete(options)
        self.params = family.backends[backend].params.complete(params)
        defaults = family.options.defaults  # of the options that only other forms have, too
        self.constants = {**family.forms[form], **defaults, **self.options, **self.params}

    @functools.cached_property
    def hash(self) -> str:
        return finish_hash(_pair(self.family, self.backend)[1], self.config_header)

    @property
    def config_header(self) -> bytes:
        lines = [
            f"constexpr {_CPP_TYPES[type(value)]} {name} = {literal(value)};\n"
            for name, value in sorted(self.constants.items())
        ]
        return f"#pragma once\n\nnamespace config {{\n{''.join(lines)}}}\n".encode()

    def units(self, arch: str) -> tuple[Unit, Unit]:
        """The binding and the kernel."""
        family = self.family
        binding = binding_of(family)
        pair = (f"{family.name}/{family.backends[self.backend].kernel}", *binding.sources)
        files = {**_pair(family, self.backend)[0], CONFIG_HEADER: self.config_header}
        return binding, Unit(arch, self.hash, self.form, pair, files, self.options, self.params)

    def __repr__(self) -> str:
        return f"Program({self.form}, {self.backend}, hash={self.hash})"


@functools.cache
def binding_of(family: Family) -> Unit:
    files = sources_of(family, family.binding)
    hash = start_hash(HOST, files).hexdigest()[:HASH_DIGITS]
    return Unit(HOST, hash, family.name, (f"{family.name}/{family.binding}",), files)


@functools.cache
def sources_of(family: Family, root: str) -> dict[str, bytes]:
    """A file and the headers that it includes, read once: a process compiles what it hashed."""
    files: dict[str, bytes] = {}
    if not _gather(family, f"{family.name}/{root}", files):
        raise RouteError(f"{family.file} names {root!r}, which is not there")
    return files


def start_hash(backend: str, files: Mapping[str, bytes]) -> "hashlib._Hash":
    digest = hashlib.sha256()
    _feed(digest, "settings", _SETTINGS[backend].encode())
    for name in sorted(files):
        _feed(digest, name, files[name])
    return digest


def finish_hash(digest: "hashlib._Hash", config_header: bytes) -> str:
    digest = digest.copy()  # the programs of a family share it
    _feed(digest, CONFIG_HEADER, config_header)
    return digest.hexdigest()[:HASH_DIGITS]


@functools.cache
def _pair(family: Family, backend: str) -> tuple[dict[str, bytes], "hashlib._Hash"]:
    """The sources of the binding and of the backend's kernel, with a digest of them all."""
    files = sources_of(family, family.binding) | sources_of(family, family.backends[backend].kernel)
    return files, start_hash(backend, files)


def _gather(family: Family, name: str, files: dict[str, bytes]) -> bool:
    """Adds a file of the family or of `common/`, and what it includes. False if there is none."""
    name = posixpath.normpath(name)
    top, _, rest = name.partition("/")
    folder = {"common": settings.TEMPLATES / "common", family.name: family.folder}.get(top)
    if name in files:
        return True
    if folder is None or not (folder / rest).is_file():
        return False
    files[name] = (folder / rest).read_bytes()
    for match in _INCLUDE.finditer(files[name]):
        included = match[1].decode(errors="replace")
        if not _gather(family, posixpath.join(posixpath.dirname(name), included), files):
            _gather(family, included, files)
    return True


def _feed(digest: "hashlib._Hash", name: str, data: bytes) -> None:
    digest.update(f"{name}\0{len(data)}\0".encode())
    digest.update(data)
