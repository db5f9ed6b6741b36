"""`cake-jit doctor`"""

import argparse
import contextlib
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import cake_jit
from cake_jit import settings
from cake_jit.cli import common
from cake_jit.errors import CakeJitError, RouteError, ToolchainError, unknown
from cake_jit.integrations.vllm import VARIABLE
from cake_jit.integrations.vllm.parts import chosen_parts, untested
from cake_jit.jit import arch as archs
from cake_jit.jit import compilers, folders, host, inventory
from cake_jit.jit.jobs import job_limit
from cake_jit.routing.devices import target_of
from cake_jit.routing.support import is_supported
from cake_jit.routing.table import current_table

_SUFFIXES = "CACHE_DIR PREBUILT NO_COMPILE RECORD ROUTES COMPILER NVRTC LOG LEDGER VLLM"
_VARIABLES = [f"CAKE_JIT_{suffix}" for suffix in _SUFFIXES.split()]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    report = _Report()
    for section in (_versions, _variables, _compilers, _caches, _routes, _devices, _torch, _vllm):
        report.section = report.facts[section.__name__.lstrip("_")] = {}
        with report.failures_as(report.problems):
            section(report)
    problems = list(dict.fromkeys(report.problems))
    warnings = [each for each in dict.fromkeys(report.warnings) if each not in problems]
    lines = []
    for title, facts in report.facts.items():
        if facts:
            lines += [
                "vLLM" if title == "vllm" else title.capitalize(),
                common.table([["", *row] for row in facts.items()]),
            ]
    lines += [f"\nWarning: {each}" for each in warnings]
    lines += [f"\nProblem: {each}" for each in problems] or ["\nNo problem found."]
    common.show(args, {**report.facts, "warnings": warnings, "problems": problems}, *lines)
    return 1 if problems else 0


class _Report:
    """A problem stops calls from working. A warning may come to."""

    def __init__(self) -> None:
        self.facts: dict[str, dict[str, str]] = {}
        self.section: dict[str, str] = {}
        self.warnings: list[str] = []
        self.problems: list[str] = []

    @contextlib.contextmanager
    def failures_as(self, messages: list[str]) -> Iterator[None]:
        try:
            yield
        except (CakeJitError, ValueError, OSError, ImportError) as error:
            messages.append(str(error))

    def needed_to_compile(self, named: bool = False) -> contextlib.AbstractContextManager[None]:
        """Whether its lack is a problem shows at the devices, whose programs may all be cached.

        The lack of a tool that the user `named` always is one.
        """
        if settings.flag("CAKE_JIT_NO_COMPILE"):
            return self.failures_as([])
        return self.failures_as(self.problems if named else self.warnings)


def _versions(report: _Report) -> None:
    report.section.update(cake_jit=cake_jit.__version__, python=platform.python_version())
    driver = host.driver_version()
    report.section["driver"] = f"CUDA {host.dotted(driver)}" if driver else "none"
    import torch
    import tvm_ffi

    report.section.update({"torch": torch.__version__, "tvm-ffi": tvm_ffi.__version__})


def _variables(report: _Report) -> None:
    for name in sorted(os.environ):
        ours = name.startswith("CAKE_JIT_")
        if os.environ[name] and (ours or name in ("CUDA_HOME", "CXX", "MAX_JOBS")):
            report.section[name] = os.environ[name]
            if ours and name not in _VARIABLES:
                report.warnings.append(unknown("variable", name, _VARIABLES))
    if (home := settings.path("CUDA_HOME")) and not home.is_dir():
        report.warnings.append(f"CUDA_HOME names {home}, which is not a folder")


def _compilers(report: _Report) -> None:
    report.section.update({"C++": "none", "ninja": "none"})
    with report.needed_to_compile():
        cxx = compilers.find_host_compiler()
        report.section["C++"] = f"{cxx.description} at {cxx.command[0]}"
    with report.needed_to_compile():
        report.section["ninja"] = compilers.find_ninja()
    named = any(map(settings.variable, ("CAKE_JIT_NVRTC", "CAKE_JIT_COMPILER")))
    with report.needed_to_compile(named):
        works = False
        for number, (name, path) in enumerate(compilers.cuda_candidates(), 1):
            try:
                found = f"{compilers.probe_cuda(name, path).description} at {path}"
                works = True
            except ToolchainError as error:
                found = str(error)
            report.section[f"CUDA {number}"] = found
        if named and not works:
            raise ToolchainError(f"no CUDA compiler runs with {compilers.narrowing_settings()}")
    report.section["jobs"] = str(job_limit())


def _caches(report: _Report) -> None:
    for folder in folders.prebuilt_caches():
        if not os.access(folder, os.R_OK | os.X_OK):
            report.problems.append(f"CAKE_JIT_PREBUILT names {folder}, which cannot be read")
    writable = folders.writable_cache()
    for root in folders.search_path():
        with report.failures_as(report.warnings):
            count = sum(1 for _ in inventory.items(root))
            if count or root == writable or root in folders.prebuilt_caches():
                role = "builds go here" if root == writable else "searched"
                report.section[str(root)] = f"{count} entries, {role}"
    with report.needed_to_compile():
        folders.usable_cache()


def _routes(report: _Report) -> None:
    report.section[str(settings.ROUTES)] = "shipped"
    report.section.update(dict.fromkeys(map(str, current_table().user_files), "yours"))
    current_table().validate()


def _needs_a_program(form: str, arch: str, gpu: str) -> bool:
    """A form that is left to PyTorch says nothing of what can be built or loaded."""
    table = current_table()
    try:
        return table.serves(form, arch) and bool(table.programs(form, arch, {}, gpu))
    except RouteError:
        return True


def _gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count)]


def _devices(report: _Report) -> None:
    import torch

    gpus = _gpus()
    if host.driver_version() and not gpus:
        report.warnings.append(
            f"there is a CUDA driver, but torch {torch.__version__} sees no GPU; check "
            "CUDA_VISIBLE_DEVICES, and that torch is a CUDA build that the driver supports"
        )
    table = current_table()
    for device in [*gpus, "cpu"]:
        name = host.cpu_name() if device == "cpu" else torch.cuda.get_device_name(device)
        report.section[device] = name
        with report.failures_as(report.problems):
            arch = target_of(device).arch
            level = host.cpu_level() if device == "cpu" else arch
            forms = [form for form in table.forms() if _needs_a_program(form, arch, name)]
            lacking = [form for form in forms if not is_supported(device, form)]
            count = f"{len(forms) - len(lacking)} of {len(forms)} forms"
            report.section[device] = f"{name}, {level}: {count}"
            if lacking and (device in gpus or not gpus):
                # An image may hold just the forms that its server uses.
                partly = len(lacking) < len(forms)
                messages = report.warnings if partly else report.problems
                messages.append(str(is_supported(device, lacking).reason))


def _torch(report: _Report) -> None:
    """What the ops leave to torch, and this build of it cannot do."""
    import torch

    from cake_jit.families.gated_mlp.recipes import recipe_for_arch

    if not torch.version.cuda:
        report.section["build"] = "ROCm, which is not supported" if torch.version.hip else "no CUDA"
        return
    report.section["build"] = f"CUDA {torch.version.cuda}"
    present = []
    for device in _gpus():
        with report.failures_as(report.problems):
            present.append(target_of(device).arch)
    for arch in dict.fromkeys(present):
        if not any(_runs_on(target, arch) for target in torch.cuda.get_arch_list()):
            report.warnings.append(
                f"torch {torch.__version__} has no kernels of its own for {arch}; install a build "
                f"for CUDA {host.dotted(archs.FIRST_CUDA[archs.capability(arch)])} or later"
            )
    for arch in dict.fromkeys(present or ["sm_90a"]):  # an image is built away from its GPU
        try:
            verdict = recipe_for_arch(arch).format
        except ValueError:
            verdict = "no: it needs Hopper or later"
        except ToolchainError as error:
            verdict = "no: cuBLAS is too old"
            report.warnings.append(str(error))
        report.section[f"FP8 MLP on {arch}"] = verdict


def _vllm(report: _Report) -> None:
    """It reads the packages' metadata, since importing vLLM takes many seconds."""
    version = next((each.version for each in metadata.distributions(name="vllm")), None)
    report.section["version"] = version or "not installed"
    parts = chosen_parts()
    report.section["plugin"] = ", ".join(parts) or f"off; {VARIABLE}=1 turns it on"
    if not parts or version is None:
        return
    if not metadata.entry_points(group="vllm.general_plugins", name="cake_jit"):
        report.problems.append("vLLM cannot find the plugin; install cake_jit with pip")
    if "cake_jit" not in os.environ.get("VLLM_PLUGINS", "cake_jit").split(","):
        report.problems.append("VLLM_PLUGINS keeps the plugin out; add cake_jit to it")
    if remark := untested(version):
        report.warnings.append(remark)


def _runs_on(target: str, arch: str) -> bool:
    """A cubin serves later GPUs of its major version, and PTX all later ones."""
    kind, _, digits = target.partition("_")
    built, number = int(digits.rstrip("af")), archs.capability(arch)
    return built <= number and (kind == "compute" or built // 10 == number // 10)
