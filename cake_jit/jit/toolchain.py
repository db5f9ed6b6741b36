"""The command that compiles a unit, and what a host needs to run the result."""

import hashlib
import json
import os
import shutil
from typing import NamedTuple

from cake_jit import settings
from cake_jit.jit import arch as archs
from cake_jit.jit import compilers, entry, host
from cake_jit.jit.program import HOST, Unit

_SHARED_LIBRARY = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-Isrc")
_CPU_KERNEL = ("-O3", "-fopenmp", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno")
# Spelt out because -march=x86-64-v3 needs GCC 11.
_CPU_LEVELS = {"x86-64-v3": ("-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mf16c", "-mmovbe")}


class Recipe(NamedTuple):
    """How to build a unit. The command runs in a folder that holds the unit's files in `src/`."""

    compiler: str
    command: tuple[str, ...]
    flags: tuple[str, ...]
    binary: str
    needs: dict[str, str]

    @property
    def cuda_major(self) -> int | None:
        return int(self.needs["cuda"]) if "cuda" in self.needs else None

    @property
    def build_id(self) -> str:
        """Tells apart the builds of one hash by toolchain and ABI."""
        abi = None if self.cuda_major else os.confstr("CS_GNU_LIBC_VERSION")
        identity = [entry.FORMAT_VERSION, self.compiler, self.flags, self.needs, abi]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[: entry.BUILD_DIGITS]


def recipe_for(unit: Unit) -> Recipe:
    source = f"src/{unit.sources[0]}"
    if unit.arch == HOST:
        return _binding(source)
    return _cpu_kernel(source) if unit.arch == archs.CPU else _cubin(source, unit.arch)


def _binding(source: str) -> Recipe:
    cxx = compilers.find_host_compiler()
    flags = (*_SHARED_LIBRARY, "-Og")  # the first call waits for this step, and -O1 adds a quarter
    # tvm-ffi's symbols come from the copy that Python has loaded, so nothing links to it.
    rest = ("-isystem", str(host.tvm_ffi_include()), source, "-o", "binding.so", "-ldl", "-pthread")
    compiler = f"{cxx.description}, tvm-ffi {host.dotted(host.tvm_ffi_version())}"
    needs = {name: host.identity(name) for name in ("machine", "tvm-ffi")}
    return Recipe(compiler, (*cxx.command, *flags, *rest), flags, "binding.so", needs)


def _cpu_kernel(source: str) -> Recipe:
    cxx = compilers.find_host_compiler()
    flags = (*_SHARED_LIBRARY, *_CPU_KERNEL, *_CPU_LEVELS.get(host.cpu_level(), ()))
    command = (*cxx.command, *flags, source, "-o", "kernel.so")
    return Recipe(cxx.description, command, flags, "kernel.so", {"cpu": host.cpu_level()})


def _cubin(source: str, arch: str) -> Recipe:
    compiler = compilers.find_cuda_compiler(arch)
    flags = ("-std=c++17", f"-arch={arch}", "--fmad=false", "--ptxas-options=-v", "-Isrc")
    if compiler.name == "nvrtc":
        # NVRTC's own cache would initialise CUDA, and a hit in it prints no resource report.
        uncached = ("--no-cache",) if compiler.version >= (12, 9) else ()
        arguments = ("kernel.cubin", source, *flags, "-default-device", *uncached)
    else:
        arguments = (*flags, *_nvcc_host_flags(), "-cubin", source, "-o", "kernel.cubin")
    command, needs = (*compiler.command, *arguments), {"cuda": str(compiler.version[0])}
    return Recipe(compiler.description, command, flags, "kernel.cubin", needs)


def _nvcc_host_flags() -> tuple[str, ...]:
    """nvcc preprocesses with the host compiler, and takes it without a launcher or arguments."""
    if not settings.variable("CXX"):
        return ()
    programs = filter(None, map(shutil.which, compilers.find_host_compiler().command))
    return ("-ccbin", os.path.abspath([*programs][-1]))
