"""What `bench` and `tune` need of a family. docs/families.md describes its `workloads` module."""

import functools
import importlib
import itertools
import math
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cake_jit.errors import CakeJitError, RouteError
from cake_jit.jit.family import Family, Value, assignments, flaw
from cake_jit.jit.program import Program
from cake_jit.routing.record import TORCH

Shape = tuple[int, ...]

_MAX_COMBINATIONS = 1000


@dataclass(frozen=True)
class Workload:
    """One call of a form. Its binding takes `inputs`, then `outputs`."""

    size: int
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]  # dense, and written in full
    reference: Callable[[], Sequence[Tensor]]  # gives what the outputs must hold
    tolerance: float = 0  # each output's largest relative error by norm; 0 is bit for bit
    torch: Callable[[], object] | None = None  # does the same work PyTorch's way

    def __post_init__(self) -> None:
        if type(self.size) is not int or self.size < 0:
            raise ValueError(f"size must be an integer from 0, got {self.size!r}")
        for name in ("inputs", "outputs"):
            if not isinstance(value := getattr(self, name), Sequence):
                raise TypeError(f"{name} must be a list, got {type(value).__name__}")
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise ValueError(f"tolerance must be a finite number from 0, got {self.tolerance!r}")
        if self.torch is not None and not callable(self.torch):
            raise TypeError(f"torch must be a function or None, got {type(self.torch).__name__}")

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def bytes_moved(self) -> int:
        return sum(each.nbytes for each in self.arguments if isinstance(each, Tensor))

    @property
    def dtype(self) -> str:
        first = next(each for each in self.arguments if isinstance(each, Tensor))
        return str(first.dtype).removeprefix("torch.")


def spell_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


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

    def require_kernel(self) -> None:
        if self.device.type not in self.family.backends:
            raise RouteError(f"{self.family.name} has no {self.device.type} kernel")

    def shapes(self, for_tuning: bool = False) -> list[Shape]:
        name = "tuning_shapes" if for_tuning and "tuning_shapes" in self._module else "shapes"
        shapes = self._list(name, tuple, self.form, self.device)
        if not shapes:
            raise self._error(f"`{name}` must return at least one shape")
        return shapes

    def workload(self, shape: Shape) -> Workload:
        workload = self._call("workload", self.form, shape, self.device, **self.options)
        if not isinstance(workload, Workload):
            raise self._error(f"`workload` must return a cake_jit.Workload, got {type(workload)}")
        return workload

    def reference(self, workload: Workload) -> Sequence[Tensor]:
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
        if reason := flaw(self.family, self.form, backend, {**self.options, **params}):
            return reason
        choices = self.family.options_of(self.form).by_name
        for rule in self.family.backends[backend].rules:
            words = set(re.findall(r"\w+", rule))
            free = {n: c.values for n, c in choices.items() if n in words and n not in self.when}
            # A rule that names no param refuses options, whatever the params are.
            if free and words & self.family.backends[backend].params.by_name.keys():
                for options in every_combination(**free):
                    values = {**self.options, **options, **params}
                    if reason := flaw(self.family, self.form, backend, values, [rule]):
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


def every_combination(**values: Sequence[Value]) -> list[dict[str, Value]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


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
