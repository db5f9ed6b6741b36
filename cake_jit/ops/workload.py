"""What a family's `workloads` module gives to `bench`, `tune` and the tests."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cake_jit.jit.family import Value
from cake_jit.ops.op import Op

Shape = tuple[int, ...]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    """One call of a form. Its binding takes `inputs`, then `outputs`."""

    size: int
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]  # dense, and written in full
    reference: Callable[[], Sequence[Tensor]]  # gives what the outputs must hold
    tolerance: float = 0  # each output's largest relative error by norm; 0 is bit for bit
    torch: Callable[[], object] | None = None  # does the same work PyTorch's way
    workspace: Tensor | None = None  # one of `inputs` that is our cost, and no part of the floor
    flops: int | None = None
    in_place: Sequence[Tensor] = ()  # those of `outputs` that the call also reads
    peers: Mapping[str, Function] = field(default_factory=dict)  # each takes copies of `inputs`
    rows: int | None = None  # as the op gives them to `load`
    _initial: Sequence[Tensor] = field(init=False, repr=False, compare=False)

    @classmethod
    def of(
        cls, op: Op, args: Sequence[Any], reference: Callable[[], Sequence[Tensor]], **more: Any
    ) -> "Workload":
        """The launch of `op(*args)`. `reference` leaves out the outputs that this call lacks."""
        launch, x = op.plan(args), args[0]
        inputs, nothing = [*args[: len(op.plan.signature.tensors)], *launch.scalars], x.new_empty(0)
        if launch.workspace is not None:
            workspace = launch.workspace()
            more["workspace"] = workspace and workspace.new(x)
            inputs.append(more["workspace"])

        def expected() -> list[Tensor]:
            found = iter(reference())
            return [nothing if each is None else next(found) for each in launch.outputs]

        outputs = [nothing if each is None else each.new(x) for each in launch.outputs]
        return cls(launch.size, inputs, outputs, expected, rows=launch.rows, **more)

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
        for name, count in ("flops", self.flops), ("rows", self.rows):
            if count is not None and (type(count) is not int or count < 0):
                raise ValueError(f"{name} must be an integer from 0, got {count!r}")
        if not isinstance(self.peers, Mapping) or not all(map(callable, self.peers.values())):
            raise TypeError("peers must be a dict of names and functions")
        if not all(is_among(each, self.outputs) for each in self.in_place):
            raise ValueError("in_place must be a list of tensors that are among the outputs")
        object.__setattr__(self, "_initial", [each.clone() for each in self.in_place])

    def restore(self) -> None:
        """Gives the in-place outputs the values that they began with."""
        for tensor, initial in zip(self.in_place, self._initial, strict=True):
            tensor.copy_(initial)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def bytes_moved(self) -> int:
        tensors = [each for each in self.arguments if isinstance(each, Tensor)]
        tensors += [each for each in self.in_place if not is_among(each, self.inputs)]
        return sum(each.nbytes for each in tensors if each is not self.workspace)

    @property
    def dtype(self) -> str:
        first = next(each for each in self.arguments if isinstance(each, Tensor))
        return str(first.dtype).removeprefix("torch.")


def is_among(tensor: Tensor, others: Sequence[Any]) -> bool:
    return any(tensor is each for each in others)


def spell_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def expect_sizes(shape: Shape, names: str) -> Shape:
    """`names` is such as "rows x width"."""
    if len(shape) != len(names.split(" x ")):
        raise ValueError(f"shape must be {names}, got {spell_shape(shape)}")
    return shape


def normals(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Draws tensors of the sizes that it is given, from one seed. It may be given another dtype."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda *size, dtype=dtype: torch.randn(
        size, dtype=dtype, device=device, generator=generator
    )


def gradients_in_float64(
    function: Function, inputs: Sequence[Tensor | None], upstream: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Those of the inputs that are not None."""
    exact = [None if each is None else each.detach().double().requires_grad_() for each in inputs]
    leaves = [each for each in exact if each is not None]
    return torch.autograd.grad(function(*exact), leaves, [each.double() for each in upstream])


def every_combination(**values: Sequence[Value]) -> list[dict[str, Value]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
