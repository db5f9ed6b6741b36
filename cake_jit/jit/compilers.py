"""Finds the compilers and ninja, and chooses among the CUDA compilers."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings
from cake_jit.errors import ToolchainError, reraise_interrupt
from cake_jit.jit import arch as archs
from cake_jit.jit import host, toolkits

_PROBE_SECONDS = 120


class HostCompiler(NamedTuple):
    command: tuple[str, ...]
    description: str


class CudaCompiler(NamedTuple):
    name: str  # "nvrtc" or "nvcc"
    path: Path
    command: tuple[str, ...]
    version: tuple[int, int]
    capabilities: frozenset[int]

    @property
    def description(self) -> str:
        return f"{self.name} {host.dotted(self.version)}"

    def objection(self, arch: str) -> str | None:
        """Why it cannot build `arch` for this host, or None if it can."""
        number = archs.capability(arch)
        first = archs.FIRST_CUDA[number]
        if self.version < first:
            return f"is too old: {arch} needs CUDA {host.dotted(first)} or later"
        if number not in self.capabilities:
            return f"does not compile for {arch}"
        return host.lacks_driver_for(self.version[0])


def find_ninja() -> str:
    folders = []
    with contextlib.suppress(ImportError):
        import ninja

        # BIN_DIR misses `pip install --target`, and another environment that is on `sys.path`.
        site = Path(ninja.__file__).parents[1]
        folders = [ninja.BIN_DIR, str(site / "bin"), str(site.parent.parent.parent / "bin")]
    if found := _which("ninja", *folders):
        return found
    raise ToolchainError("ninja was not found; run `pip install ninja`")


def find_host_compiler() -> HostCompiler:
    if text := settings.variable("CXX"):
        try:
            words = [text] if os.path.isfile(text) else shlex.split(text)
        except ValueError as error:
            raise ToolchainError(f"CXX={text!r} cannot be split into words: {error}") from None
        if not words or not (program := _which(words[0])):
            raise ToolchainError(f"CXX={text!r} names no program; correct it or unset it")
        return _probe_host((program, *words[1:]))
    for name in ("g++", "c++", "clang++", f"{host.machine()}-conda-linux-gnu-g++"):
        if program := _which(name):
            return _probe_host((program,))
    raise ToolchainError(
        "no C++17 compiler was found; install g++ 9 or later (`apt-get install g++`) or set CXX"
    )


def find_cuda_compiler(arch: str) -> CudaCompiler:
    """The newest NVRTC, or failing that the first nvcc, that can build `arch` for this host."""
    objections = []
    for name, path in cuda_candidates():
        try:
            compiler = probe_cuda(name, path)
        except ToolchainError as error:
            objections.append(str(error))
            continue
        if (objection := compiler.objection(arch)) is None:
            return compiler
        objections.append(f"{compiler.description} at {path} {objection}")
    found = "".join(f"\n  {line}" for line in objections) or " none was found."
    narrowed = narrowing_settings()
    named = f" with {narrowed}" if narrowed else ""
    raise ToolchainError(f"no CUDA compiler can build {arch}{named}:{found}\n{_advice(arch)}")


def narrowing_settings() -> str:
    """The variables that rule other CUDA compilers out, as `NAME=VALUE`."""
    names = ("CAKE_JIT_NVRTC", "CAKE_JIT_COMPILER")
    if toolkits.wanted_compiler() == "nvcc":
        names = ("CAKE_JIT_COMPILER", "CUDA_HOME")
    return " and ".join(f"{name}={value}" for name in names if (value := settings.variable(name)))


def _advice(arch: str) -> str:
    """How to get a compiler that knows `arch`, and whose code this driver can run."""
    number, driver = archs.capability(arch), host.driver_version()
    first = archs.FIRST_CUDA[number]
    if driver and driver[0] < first[0]:
        return f"Upgrade the driver: {arch} needs one for CUDA {first[0]} or later."
    major = min(driver[0] if driver else 13, archs.LAST_CUDA_MAJOR.get(number, 13))
    oldest = host.dotted(max(first, (major, 0)))
    if toolkits.wanted_compiler() == "nvcc":
        return (
            f"Set CUDA_HOME to a CUDA {major} toolkit, {oldest} or later, or unset "
            "CAKE_JIT_COMPILER to use NVRTC."
        )
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    return (
        f"Run `pip install --upgrade --target DIR '{package}>={oldest},<{major + 1}'` and set "
        "CAKE_JIT_NVRTC=DIR."
    )


def cuda_candidates() -> Iterator[tuple[str, Path]]:
    seen = set()
    found = {"nvrtc": toolkits.nvrtc_libraries(), "nvcc": toolkits.nvcc_programs(_which("nvcc"))}
    for name, paths in found.items():
        for path in paths:
            if (real := path.resolve()) not in seen:
                seen.add(real)
                yield name, path


@functools.cache
def probe_cuda(name: str, path: Path) -> CudaCompiler:
    command: tuple[str, ...]
    if name == "nvrtc":
        # An embedded interpreter's `sys.executable` may be empty.
        python = sys.executable or _which("python3") or "python3"
        command = (python, "-I", "-S", str(Path(__file__).with_name("nvrtc_main.py")), str(path))
        output = _output(command, f"nvrtc at {path}")
    else:
        command = (str(path),)
        output = "".join(
            _output((*command, flag), f"nvcc at {path}")
            for flag in ("--version", "--list-gpu-arch")
        )
    release = re.search(r"release (\d+)\.(\d+)", output)
    if release is None:
        raise ToolchainError(f"{name} at {path} does not state its version")
    numbers = frozenset(map(int, re.findall(r"compute_(\d+)", output)))
    return CudaCompiler(name, path, command, (int(release[1]), int(release[2])), numbers)


def _which(name: str, *first: str) -> str | None:
    """Searches the interpreter's folder too, since the environment may not be activated."""
    folders = [*first, *os.get_exec_path(), os.path.dirname(sys.executable or "")]
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    return found and os.path.abspath(found)


@functools.cache
def _probe_host(command: tuple[str, ...]) -> HostCompiler:
    output = _output((*command, "--version"), shlex.join(command))
    return HostCompiler(command, output.strip().partition("\n")[0])


def _output(command: tuple[str, ...], what: str) -> str:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reraise_interrupt(error)
        raise ToolchainError(f"{what} does not run: {error}") from None
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        raise ToolchainError(f"{what} does not run: {lines[-1]}")
    return result.stdout
