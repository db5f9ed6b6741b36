"""What a family's plan says of a call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.jit.family import Value
from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape
from cake_jit.ops.signature import Signature

Buffers = Sequence[Tensor | None]


class Output:
    """A tensor that a launch writes. `name` is what errors call a buffer that is given for it."""

    is_written = True

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.name, self.shape, self.dtype, self.strides = name, tuple(shape), dtype, strides

    def new(self, beside: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self.strides is None:
            return beside.new_empty(self.shape, dtype=dtype or self.dtype)
        return beside.new_empty_strided(self.shape, self.strides, dtype=dtype or self.dtype)

    def check(self, buffer: object, device: torch.device) -> None:
        tensor = expect_tensor(self.name, buffer, self.dtype)
        expect_device(self.name, tensor, device)
        if tensor.shape != self.shape:
            raise refuse_shape(self.name, tensor, f"shape {list(self.shape)}")


def like(name: str, tensor: Tensor | None) -> Output | None:
    return None if tensor is None else Output(name, tensor.shape, tensor.dtype)


class Launch(NamedTuple):
    """The binding takes the plan's tensors, `scalars`, the workspace if any, and `outputs`.

    Attributes:
        form: With `size` and `options`, it chooses the program.
        outputs: None stands where this call has no such output.
        workspace: Is asked only for real tensors, so it may depend on their device and sizes.
        after: Is called with the inputs and the results, after each launch.
        rows: Lets records tell decode from prefill, for a form whose size is a width.
    """

    form: str
    size: int
    options: Mapping[str, Value]
    scalars: tuple[object, ...]
    outputs: Sequence[Output | None]
    workspace: Callable[[], Output | None] | None = None
    after: Callable[[Sequence[Any], Sequence[Any]], None] | None = None
    rows: int | None = None


class Planner:
    """A family's plan, with the checks that its annotations and its outputs imply."""

    def __init__(self, plan: Callable[..., Launch]) -> None:
        self._plan, self.signature = plan, Signature(plan)

    def __call__(self, args: Sequence[Any], out: Buffers = ()) -> Launch:
        return self.of_checked(self.signature.checked(*args), out)

    def of_checked(self, args: Sequence[Any], out: Buffers = ()) -> Launch:
        launch = self._plan(*args)
        for output, buffer in zip(launch.outputs, out, strict=False):
            if output is not None and buffer is not None:
                output.check(buffer, args[0].device)
        return launch
