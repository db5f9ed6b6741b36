"""What this host can run, found without starting a process or initialising CUDA."""

import ctypes
import functools
import importlib.util
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

from cake_jit.errors import ToolchainError, suppress_os_errors

_V3_FEATURES = {"avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"}
_SYMBOL_VERSION = rb"\0(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)+)(?=\0)"


def machine() -> str:
    return os.uname().machine


@functools.cache
def cpu_level() -> str:
    """The portable instruction set that `cpu` stands for here."""
    if machine() != "x86_64":
        return machine()
    return "x86-64-v3" if _V3_FEATURES.issubset(_cpu_field("flags").split()) else "x86-64"


def cpu_name() -> str:
    return _cpu_field("model name") or machine()


def _cpu_field(name: str) -> str:
    with suppress_os_errors(), open("/proc/cpuinfo", errors="replace") as file:
        return next((line.partition(":")[2].strip() for line in file if line.startswith(name)), "")
    return ""


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None where there is no driver."""
    version = ctypes.c_int()
    with suppress_os_errors():
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000, version.value % 1000 // 10
    return None


@functools.cache
def tvm_ffi_include() -> Path:
    spec = importlib.util.find_spec("tvm_ffi")  # importing it would import torch
    if spec is None or spec.origin is None:
        raise ToolchainError("tvm-ffi is not installed; run `pip install apache-tvm-ffi`")
    return Path(spec.origin).parent / "include"


@functools.cache
def tvm_ffi_version() -> tuple[int, ...]:
    header = (tvm_ffi_include() / "tvm/ffi/c_api.h").read_bytes()
    return tuple(map(int, re.findall(rb"#define TVM_FFI_VERSION_[A-Z]+ (\d+)", header)))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def runtime_needs(library: bytes) -> dict[str, str]:
    """The newest glibc and libstdc++ symbol versions that a shared library names."""
    versions: dict[str, tuple[int, ...]] = {}
    for prefix, number in re.findall(_SYMBOL_VERSION, library):
        name = prefix.decode()
        versions[name] = max(versions.get(name, ()), _numbers(number.decode()))
    return {name: dotted(version) for name, version in versions.items()}


def unmet(needs: Mapping[str, str], newest_cuda: int | None = None) -> str | None:
    """Says why this host cannot run a build with these needs, or returns None if it can."""
    for name, needed in needs.items():
        if name == "cuda":
            if reason := lacks_driver_for(int(needed)):
                return f"it {reason}"
            if newest_cuda and newest_cuda < int(needed):
                return f"it needs a driver for CUDA {needed}, and CUDA {newest_cuda} is wanted"
        elif name in ("GLIBC", "GLIBCXX", "CXXABI"):
            if not _provides(name, needed):
                library = "glibc" if name == "GLIBC" else "libstdc++"
                return f"it needs {name}_{needed}, which this host's {library} lacks"
        elif (found := identity(name)) != needed:
            return f"it needs {name} {needed}, and this host has {found}"
    return None


def lacks_driver_for(cuda_major: int) -> str | None:
    """Says why the driver cannot run code from that release. A host with no driver only builds."""
    driver = driver_version()
    if driver and driver[0] < cuda_major:
        return f"needs a driver for CUDA {cuda_major}, and this one is for {dotted(driver)}"
    return None


def identity(name: str) -> str:
    """A property of the host that a build must match exactly."""
    if name == "tvm-ffi":
        return dotted(tvm_ffi_version()[:2])  # its ABI holds within a minor version
    return {"machine": machine(), "cpu": cpu_level()}.get(name, "no such thing")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


@functools.cache
def _provides(prefix: str, version: str) -> bool:
    if prefix == "GLIBC":
        found = re.search(r"\d+\.\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")
        return found is not None and _numbers(found[0]) >= _numbers(version)[:2]
    library = _libstdcxx()
    if library is None:
        return False
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(f"\0{prefix}_{version}\0".encode()) >= 0


def _libstdcxx() -> Path | None:
    """The copy that this process uses, which under conda is not the system's."""
    with suppress_os_errors():
        info = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the file's name
        ctypes.CDLL(None).dladdr(ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"], info)
        return Path(os.fsdecode(info[0] or b""))
    return None
