"""What `bench` and `tune` need of a family. docs/families.md describes its `workloads` module."""

import importlib
import itertools
import math
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cake_jit.errors import RouteError
from cake_jit.jit.family import Family, Value, flaw
from cake_jit.jit.program import Program

Shape = tuple[int, ...]

_MAX_COMBINATIONS = 1000


@dataclass(frozen=True)
class Workload:
    """One call of a form. Its binding takes `inputs`, then `outputs`."""

    size: int
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]  # dense, and written in full
    reference: Callable[[], Sequence[Tensor]]  # gives what the outputs must hold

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
    """A form with its options, on a device."""

    def __init__(
        self, family: Family, form: str, device: torch.device, options: Mapping[str, Value] = {}
    ) -> None:
        self.family, self.form, self.device = family, form, device
        self.options = family.options.complete(options)
        if device.type not in family.backends:
            raise RouteError(f"{family.name} has no {device.type} kernel")
        self._module = _workloads_module(family)

    def shapes(self, for_tuning: bool = False) -> list[Shape]:
        name = "tuning_shapes" if for_tuning and "tuning_shapes" in self._module else "shapes"
        return list(self._module[name](self.form, self.device))

    def workload(self, shape: Shape) -> Workload:
        workload: Workload = self._module["workload"](self.form, shape, self.device, **self.options)
        return workload

    def hard_cases(self) -> list[Workload]:
        if "hard_cases" not in self._module:
            return []
        return list(self._module["hard_cases"](self.form, self.device, **self.options))

    def candidates(self, size: int) -> list[Program]:
        """By default, every combination of params that the rules allow."""
        if "candidates" in self._module:
            combinations = self._module["candidates"](self.form, self.device, size)
        else:
            choices = self.family.backends[self.device.type].params.by_name
            if math.prod(len(choice.values) for choice in choices.values()) > _MAX_COMBINATIONS:
                raise RouteError(
                    f"{self.family.name} has too many params to try; define `candidates`"
                )
            combinations = every_combination(
                **{name: each.values for name, each in choices.items()}
            )
        return [
            Program(self.family, self.form, self.device.type, self.options, params)
            for params in combinations
            if not flaw(self.family, self.form, self.device.type, {**self.options, **params})
        ]


def every_combination(**values: Sequence[Value]) -> list[dict[str, Value]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _workloads_module(family: Family) -> Mapping[str, Any]:
    name, where = family.workloads, family.folder / "family.toml"
    if name is None:
        raise RouteError(f"{where} names no `workloads`, which bench and tune need")
    if name.endswith(".py"):
        module = runpy.run_path(str(family.folder / name))
    else:
        module = vars(importlib.import_module(name))
    if not {"shapes", "workload"} <= module.keys():
        raise RouteError(f"{where}: {name} must define `shapes` and `workload`")
    return module
