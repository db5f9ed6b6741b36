"""Where NVRTC and nvcc lie, wherever pip, conda or a toolkit put them. It starts no process."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from cake_jit import settings
from cake_jit.errors import ToolchainError
from cake_jit.jit import host

_RELEASE = re.compile(r"\.so\.(\d+)\.(\d+)")


def wanted_compiler() -> str | None:
    """`nvrtc` or `nvcc`, if the variables leave only one."""
    wanted = (settings.variable("CAKE_JIT_COMPILER") or "").strip().lower()
    if wanted not in ("", "nvrtc", "nvcc"):
        raise ToolchainError(f"CAKE_JIT_COMPILER must be nvrtc or nvcc, got {wanted!r}")
    return wanted or ("nvrtc" if settings.variable("CAKE_JIT_NVRTC") else None)


def nvrtc_libraries() -> list[Path]:
    """Newest first."""
    if wanted_compiler() == "nvcc":
        return []
    if chosen := settings.path("CAKE_JIT_NVRTC"):
        found = [chosen] if chosen.is_file() else _libraries_under(chosen)
        if not found:
            raise ToolchainError(f"CAKE_JIT_NVRTC={chosen} is not libnvrtc.so or a folder with it")
    else:
        found = [lib for site in _site_folders() for lib in _libraries_under(site, "nvidia/*/lib")]
        for root in _toolkit_roots():
            found += _libraries_under(root, "lib64", "lib", f"lib/{host.machine()}-linux-gnu")
    return sorted(found, key=_release_of, reverse=True)


@functools.cache
def newest_nvrtc() -> tuple[int, ...]:
    """The release of the newest NVRTC whose code the driver can run. Empty if there is none."""
    releases = filter(None, map(_release_of, nvrtc_libraries()))
    return next((each for each in releases if not host.lacks_driver_for(each[0])), ())


def nvcc_programs(on_path: str | None) -> Iterator[Path]:
    """In order of preference. `on_path` is the one that a shell would run."""
    wanted, home = wanted_compiler(), settings.path("CUDA_HOME")
    if wanted == "nvrtc":
        return
    found = [home / "bin/nvcc"] if home else []
    if home and wanted == "nvcc":
        if not os.access(found[0], os.X_OK):
            raise ToolchainError(f"CUDA_HOME={home} has no bin/nvcc; correct it or unset it")
    else:
        found += [Path(on_path)] if on_path else []
        found += [nvcc for site in _site_folders() for nvcc in site.glob("nvidia/*/bin/nvcc")]
        found += [root / "bin/nvcc" for root in _toolkit_roots()]
    yield from (path for path in found if os.access(path, os.X_OK))


def _release_of(library: Path) -> tuple[int, ...]:
    """A toolkit has it in the library's real name, and a wheel in that of its built-ins."""
    major = library.suffix if library.suffix[1:].isdecimal() else ".*"
    builtins = library.parent.glob(f"libnvrtc-builtins.so{major}.*")
    for path in (library.resolve(), *builtins):
        if match := _RELEASE.search(path.name):
            return int(match[1]), int(match[2])
    return ()


def _libraries_under(root: Path, *folders: str) -> list[Path]:
    found: list[Path] = []
    for folder in folders or (".", "lib64", "lib", "nvidia/*/lib"):
        found += sorted(root.glob(f"{folder}/libnvrtc.so.[0-9][0-9]"), reverse=True)
    return found


def _site_folders() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path if os.path.isdir(f"{entry}/nvidia")]


def _toolkit_roots() -> list[Path]:
    chosen = [settings.path("CUDA_HOME"), Path(sys.prefix), settings.path("CONDA_PREFIX")]
    return [*filter(None, chosen), Path("/usr/local/cuda"), Path("/usr")]
