"""What a family's `workloads` module gives to `bench`.

The module has `shapes(form, device)`, the default shapes, and `workload(form, shape, device)`.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from cake_jit.errors import RouteError
from cake_jit.routing.table import current_table

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """One call of a form. Its binding takes the inputs, then the outputs."""

    size: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    reference: Callable[[], Sequence[Tensor]]  # what the outputs must hold

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def bytes_moved(self) -> int:
        return sum(tensor.nbytes for tensor in self.arguments)


class Workloads(Protocol):
    def shapes(self, form: str, device: torch.device) -> list[Shape]: ...

    def workload(self, form: str, shape: Shape, device: torch.device) -> Workload: ...


def workloads_of(form: str) -> Workloads:
    family = current_table().family_of(form)
    if family.workloads is None:
        raise RouteError(f"{family.folder / 'family.toml'} names no `workloads` module")
    return cast(Workloads, importlib.import_module(family.workloads))
