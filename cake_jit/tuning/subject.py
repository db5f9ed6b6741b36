"""A family's `workloads` module, as `bench` and `tune` use it. See docs/families.md."""

import functools
import importlib
import math
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.errors import CakeJitError, RouteError
from cake_jit.jit.choices import assignments
from cake_jit.jit.family import Family, Value
from cake_jit.jit.program import Program
from cake_jit.ops.benchmark import Benchmark
from cake_jit.ops.shapes import Draw
from cake_jit.ops.workload import Shape, Workload, every_combination
from cake_jit.routing.record import TORCH

_MAX_COMBINATIONS = 1000


class Subject:
    """A form with its options, on a device.

    With `all_options`, it stands for every value of the options that are not given.
    """

    def __init__(
        self,
        family: Family,
        form: str,
        device: torch.device,
        options: Mapping[str, Value] = {},
        all_options: bool = False,
    ) -> None:
        self.family, self.form, self.device = family, form, device
        self.options = family.options_of(form).complete(options)
        self.when = {n: v for n, v in self.options.items() if n in options or not all_options}
        if not family.torch:
            self.require_kernel()
        self._module = self._guarded("loading it", _workloads_module, family)

    @property
    def operation(self) -> str:
        return self.form

    def require_kernel(self) -> None:
        if self.device.type not in self.family.backends:
            raise RouteError(f"{self.family.name} has no {self.device.type} kernel")

    def shapes(self, for_tuning: bool = False) -> list[Shape]:
        name = "tuning_shapes" if for_tuning and "tuning_shapes" in self._module else "shapes"
        if for_tuning and self.tunes_on_a_draw:
            fixed = self._list(name, tuple, self.form, self.device) if name != "shapes" else []
            return fixed + self.drawn_shapes(Draw())
        shapes = self._list(name, tuple, self.form, self.device)
        if not shapes:
            raise self._error(f"`{name}` must return at least one shape")
        return shapes

    def drawn_shapes(self, draw: Draw) -> list[Shape]:
        if "drawn_shapes" not in self._module:
            return []
        return self._list("drawn_shapes", tuple, self.form, draw)

    @property
    def tunes_on_a_draw(self) -> bool:
        """Drawn shapes are too large to tune the CPU on."""
        return self.device.type == "cuda" and bool(self.drawn_shapes(Draw()))

    def workload(self, shape: Shape) -> Workload:
        workload = self._call("workload", self.form, shape, self.device, **self.options)
        if not isinstance(workload, Workload):
            raise self._error(f"`workload` must return a cake_jit.Workload, got {type(workload)}")
        return workload

    def reference(self, workload: Workload) -> Sequence[Tensor]:
        workload.restore()
        expected = self._guarded("`reference`", workload.reference)

        def kinds(tensors: Sequence[Tensor]) -> list[object]:
            """With a tolerance, the reference may be more precise than the outputs."""
            return [
                each.shape if workload.tolerance else (each.shape, each.dtype) for each in tensors
            ]

        if not isinstance(expected, Sequence) or kinds(expected) != kinds(workload.outputs):
            raise self._error("`reference` must return a list of tensors that are like the outputs")
        return expected

    def check_torch(self, workload: Workload) -> None:
        """Runs PyTorch's way once, so that a mistake in it is reported as that."""
        if workload.torch is None:
            raise self._error(f"{self.form} is routed to {TORCH}, but its workload has no `torch`")
        if not self.family.torch:
            raise self._error("a workload has `torch`, so family.toml must say `torch = true`")
        self._guarded("`torch`", workload.torch)

    def hard_cases(self) -> list[Workload]:
        if "hard_cases" not in self._module:
            return []
        return self._list("hard_cases", Workload, self.form, self.device, **self.options)

    def candidates(self, size: int) -> list[Program]:
        """By default, every combination of params that the rules allow."""
        backend = self.device.type
        if "candidates" in self._module:
            combinations = self._list("candidates", dict, self.form, self.device, size)
        else:
            choices = self.family.backends[backend].params.by_name
            if math.prod(len(choice.values) for choice in choices.values()) > _MAX_COMBINATIONS:
                raise self._error("there are too many params to try them all; define `candidates`")
            combinations = every_combination(**{name: c.values for name, c in choices.items()})
        programs = [Program(self.family, self.form, backend, self.options, p) for p in combinations]
        return [each for each in programs if not self.flaw(each.params)]

    def flaw(self, params: Mapping[str, Value]) -> str | None:
        """A rule that params break, under these options or others that `when` admits."""
        backend = self.device.type
        if reason := self.family.broken_rule(self.form, backend, {**self.options, **params}):
            return reason
        choices = self.family.options_of(self.form).by_name
        for rule in self.family.backends[backend].rules:
            words = set(re.findall(r"\w+", rule))
            free = {n: c.values for n, c in choices.items() if n in words and n not in self.when}
            # A rule that names no param refuses options, whatever the params are.
            if free and words & self.family.backends[backend].params.by_name.keys():
                for options in every_combination(**free):
                    values = {**self.options, **options, **params}
                    if reason := self.family.broken_rule(self.form, backend, values, [rule]):
                        return f"with {' '.join(assignments(options))}, {reason}"
        return None

    def _list(self, name: str, kind: type, /, *arguments: object, **options: Value) -> list[Any]:
        items = self._call(name, *arguments, **options)
        if not isinstance(items, Sequence) or not all(isinstance(each, kind) for each in items):
            raise self._error(f"`{name}` must return a list of {kind.__name__}s")
        return list(items)

    def _call(self, name: str, /, *arguments: object, **options: Value) -> Any:
        if name not in self._module:
            raise self._error(f"`{name}` is not defined")
        return self._guarded(
            f"`{name}`", functools.partial(self._module[name], **options), *arguments
        )

    def _guarded(self, what: str, function: Callable[..., Any], *arguments: object) -> Any:
        """A mistake in a family's Python is reported as that. A `ValueError` refuses a shape."""
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, ValueError | TimeoutError | CakeJitError) or is_out_of_memory(
                error
            ):
                raise
            raise self._error(f"{what} raised {type(error).__name__}: {error}") from error

    def _error(self, message: str) -> RouteError:
        return RouteError(f"{self.family.workloads} of {self.family.folder}: {message}")


def benchmarks_of(family: Family) -> Sequence[Benchmark]:
    """Only the shipped families have public ops."""
    if not (family.workloads or "").startswith("cake_jit."):
        return []
    benchmarks: Sequence[Benchmark] = _workloads_module(family).get("BENCHMARKS", [])
    return benchmarks


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU, torch has no exception of its own for this."""
    words = "out of memory|allocate memory|overflow"
    return isinstance(error, RuntimeError) and bool(re.search(words, str(error)))


def _workloads_module(family: Family) -> Mapping[str, Any]:
    name = family.workloads
    if name is None:
        raise RouteError(f"{family.folder / 'family.toml'} names no `workloads` to measure")
    if not name.endswith(".py"):
        return vars(importlib.import_module(name))
    sys.path.insert(0, str(family.folder))  # as for a script, so that it can import its neighbours
    try:
        return runpy.run_path(str(family.folder / name))
    finally:
        sys.path.remove(str(family.folder))
