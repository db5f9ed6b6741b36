"""Finds the compilers and ninja, wherever pip, conda or a toolkit put them."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cake_jit import settings
from cake_jit.errors import ToolchainError
from cake_jit.jit import arch as archs
from cake_jit.jit import host

_PROBE_SECONDS = 120


@dataclass(frozen=True)
class HostCompiler:
    command: tuple[str, ...]
    description: str


@dataclass(frozen=True)
class CudaCompiler:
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
        first = archs.FIRST_CUDA.get(number, (12, 0))
        if self.version < first:
            return f"is too old: {arch} needs CUDA {host.dotted(first)} or later"
        if number not in self.capabilities:
            return f"does not compile for {arch}"
        driver = host.driver_version()
        if driver and driver[0] < self.version[0]:
            return (
                f"needs a driver for CUDA {self.version[0]}, and this one is for "
                f"{host.dotted(driver)}; upgrade the driver or use a CUDA {driver[0]} compiler"
            )
        return None


def find_ninja() -> str:
    folders = []
    try:
        import ninja

        # BIN_DIR misses `pip install --target`, and another environment that is on `sys.path`.
        site = Path(ninja.__file__).parents[1]
        folders = [ninja.BIN_DIR, str(site / "bin"), str(site.parent.parent.parent / "bin")]
    except ImportError:
        pass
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
    """The first NVRTC, or failing that nvcc, that can build `arch` for this host."""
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
    first = host.dotted(archs.FIRST_CUDA.get(archs.capability(arch), (13, 0)))
    found = "".join(f"\n  {line}" for line in objections) or " none was found."
    raise ToolchainError(
        f"no CUDA compiler can build {arch}:{found}\nInstall NVRTC {first} or later with "
        "`pip install --target DIR nvidia-cuda-nvrtc` and set CAKE_JIT_NVRTC=DIR, or set "
        "CUDA_HOME to a toolkit with nvcc."
    )


def cuda_candidates() -> Iterator[tuple[str, Path]]:
    wanted = (settings.variable("CAKE_JIT_COMPILER") or "").strip().lower()
    if wanted not in ("", "nvrtc", "nvcc"):
        raise ToolchainError(f"CAKE_JIT_COMPILER must be nvrtc or nvcc, got {wanted!r}")
    seen = set()
    for name, paths in (("nvrtc", _nvrtc_libraries), ("nvcc", _nvcc_programs)):
        for path in paths() if wanted in ("", name) else ():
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


def _nvrtc_libraries() -> Iterator[Path]:
    if chosen := settings.path("CAKE_JIT_NVRTC"):
        found = [chosen] if chosen.is_file() else _libraries_under(chosen)
        if not found:
            raise ToolchainError(f"CAKE_JIT_NVRTC={chosen} is not libnvrtc.so or a folder with it")
        yield from found
        return
    for folder in _site_folders():
        yield from _libraries_under(folder, "nvidia/*/lib")
    for root in _toolkit_roots():
        yield from _libraries_under(root, "lib64", "lib", f"lib/{host.machine()}-linux-gnu")


def _libraries_under(root: Path, *folders: str) -> list[Path]:
    found: list[Path] = []
    for folder in folders or (".", "lib64", "lib", "nvidia/*/lib"):
        found += sorted(root.glob(f"{folder}/libnvrtc.so.[0-9][0-9]"), reverse=True)
    return found


def _nvcc_programs() -> Iterator[Path]:
    chosen = settings.path("CUDA_HOME")
    found = [chosen / "bin/nvcc"] if chosen else []
    found += [Path(program)] if (program := _which("nvcc")) else []
    found += [nvcc for folder in _site_folders() for nvcc in folder.glob("nvidia/*/bin/nvcc")]
    found += [root / "bin/nvcc" for root in _toolkit_roots()]
    return (path for path in found if os.access(path, os.X_OK))


def _site_folders() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path if os.path.isdir(f"{entry}/nvidia")]


def _toolkit_roots() -> list[Path]:
    chosen = [settings.path("CUDA_HOME"), Path(sys.prefix), settings.path("CONDA_PREFIX")]
    return [*filter(None, chosen), Path("/usr/local/cuda"), Path("/usr")]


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
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"{what} does not run: {error}") from None
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        raise ToolchainError(f"{what} does not run: {lines[-1]}")
    return result.stdout
