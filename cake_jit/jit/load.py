"""Turns a program into a callable, with tvm-ffi."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cake_jit import errors
from cake_jit.errors import ORDINARY, reraise_interrupt
from cake_jit.jit import arch as archs
from cake_jit.jit import cache, folders
from cake_jit.jit.entry import Entry, UnusableEntry
from cake_jit.jit.program import Program
from cake_jit.settings import log

Binding = Callable[..., None]

_DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_LOAD_ERRORS = (UnusableEntry, *ORDINARY)
_binders: dict[str, Callable[..., Binding]] = {}  # each family's `bind`, by the binding's hash


def load_program(program: Program, arch: str, device_index: int) -> Binding:
    """Builds the program if it must, and binds it to a device."""
    binding, kernel = program.units(arch)
    constants = [item for pair in program.constants.items() for item in pair]
    while True:
        entries = cache.obtain([kernel] if binding.hash in _binders else [binding, kernel])
        try:
            if binding.hash not in _binders:
                _binders[binding.hash] = _open_binding(entries[0])
            device_type, code = _DLPACK_DEVICE_TYPES[program.backend], _code(entries[-1], arch)
            bound = _binders[binding.hash](device_type, device_index, code, *constants)
        except _LOAD_ERRORS as error:
            reraise_interrupt(error)
            if any(entry.is_gone() for entry in entries):
                continue
            if isinstance(error, errors.CakeJitError):
                raise
            raise errors.CakeJitError(f"cannot load {kernel}: {error}") from None
        log.info("loaded %s from %s", kernel, entries[-1].folder)
        return bound


def _open_binding(entry: Entry) -> Any:
    import tvm_ffi

    for error in (errors.CakeJitError, errors.RouteError, errors.ToolchainError):
        tvm_ffi.register_error(error.__name__, error)
    check_executable(entry.folder)
    path = str(entry.binary)
    if path.isascii():
        return tvm_ffi.load_module(path).get_function("bind")
    # tvm-ffi encodes a path as UTF-8, which the locale may not. dlopen knows a library by its path,
    # and a descriptor's number comes again, so the hash stays in the path.
    cache_folder = os.open(entry.folder.parents[2], os.O_PATH)
    try:
        path = os.path.join(f"/proc/self/fd/{cache_folder}", *entry.binary.parts[-4:])
        return tvm_ffi.load_module(path).get_function("bind")
    finally:
        os.close(cache_folder)


def _code(entry: Entry, arch: str) -> bytes:
    if arch == archs.CPU:
        check_executable(entry.folder)
        return os.fsencode(entry.binary)
    return entry.read(entry.binary.name, counts_as_use=True)


def check_executable(folder: Path) -> None:
    if folders.is_noexec(folder):
        raise errors.CakeJitError(
            f"{folder} is on a file system mounted noexec, so its code cannot be loaded; mount it "
            "with exec, or move the cache and set CAKE_JIT_CACHE_DIR"
        )
