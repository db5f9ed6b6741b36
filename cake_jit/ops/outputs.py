"""Allocates a quantizer's outputs, and fills the gaps of its `out=`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cake_jit import formats
from cake_jit.formats import CODES, E8M0, Buffer
from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape
from cake_jit.quantized import Quantized

Buffers = Sequence[Tensor | None]
NO_BUFFERS = (None, None, None, None)


class Outputs:
    """The outputs for values of `shape`. If `stacked`, its first dimension counts experts."""

    def __init__(
        self,
        shape: Sequence[int],
        format: str,
        layout: str,
        rowwise: bool,
        colwise: bool,
        stacked: bool = False,
    ) -> None:
        rows, width = shape[1] if stacked else math.prod(shape[:-1]), shape[-1]
        of_matrix = [
            Buffer((rows, width), (1, rows)),
            formats.scales_of(format, layout, rows, width),
            formats.scales_of(format, layout, rows, width, colwise=True),
        ]
        of_all = [each.stacked(shape[0]) if stacked else each for each in of_matrix]
        self.buffers = [Buffer(tuple(shape), None), *of_all]
        self.rowwise, self.colwise = rowwise, colwise
        self.scale_dtype = formats.scale_dtype(format, layout)

    def on(self, device: torch.device) -> "Outputs":
        """Lets `complete` reuse one pair of zero-size tensors, until a caller changes one."""
        self._shared = shared_empties(device, self.scale_dtype)
        self._device = device
        return self

    def complete(self, out: Buffers, *empties: Tensor) -> Quantized:
        """Allocates what `out` lacks.

        `empties` are zero-size codes and scales, which give device and dtype, and fill a disabled
        side. They may be left out after `on`.
        """
        row_output, col_output, row_scales, col_scales = out
        if type(out) is Quantized and not (
            row_output is None or col_output is None or row_scales is None or col_scales is None
        ):
            return out
        buffers, (codes, scales) = self.buffers, empties or self._shared
        if not empties and (codes._version or scales._version):  # resized, or an op's `out=`
            codes, scales = self.on(self._device)._shared
        if row_output is None:
            row_output = codes.new_empty(buffers[0].shape) if self.rowwise else codes
        if col_output is None:
            col_output = _allocate(codes, *buffers[1]) if self.colwise else codes
        if row_scales is None:
            row_scales = _allocate(scales, *buffers[2]) if self.rowwise else scales
        if col_scales is None:
            col_scales = _allocate(scales, *buffers[3]) if self.colwise else scales
        # This is `Quantized(...)` without its Python frame, which shows in a call's host time.
        return tuple.__new__(Quantized, (row_output, col_output, row_scales, col_scales))

    def fill(self, out: Buffers | None, like: Tensor, op: Callable[[Buffers], object]) -> Quantized:
        """Completes `out` for a mutating op, and runs that.

        Inductor cannot mutate an E8M0 tensor, so such scales start as bytes if they are made here.
        """
        given, as_bytes = NO_BUFFERS if out is None else out, self.scale_dtype == E8M0
        empties = new_empties(like, torch.uint8 if as_bytes else self.scale_dtype)
        buffers = list(self.complete(given, *empties))
        op(
            [
                each if (self.colwise if i % 2 else self.rowwise) else None
                for i, each in enumerate(buffers)
            ]
        )
        for i in (2, 3):
            if as_bytes and given[i] is None:
                buffers[i] = buffers[i].view(E8M0)
        return Quantized(*buffers)

    def check(self, out: object, device: torch.device) -> None:
        """Shapes and strides are left to the binding."""
        if not isinstance(out, tuple | list):
            raise TypeError(f"out must be a Quantized or a tuple of four, got {type(out).__name__}")
        if len(out) != 4:
            raise ValueError(f"out must have four entries, as a Quantized does, got {len(out)}")
        scales = (E8M0, torch.uint8) if self.scale_dtype == E8M0 else (self.scale_dtype,)
        for i, buffer in enumerate(out):
            if buffer is not None:
                name = f"out.{Quantized._fields[i]}"
                if self.colwise if i % 2 else self.rowwise:
                    expect_tensor(name, buffer, *(scales if i >= 2 else (CODES,)))
                    expect_device(name, buffer, device)
                elif not isinstance(buffer, Tensor):
                    raise TypeError(f"{name} must be a tensor or None, got {type(buffer).__name__}")
                elif buffer.numel():
                    side = "colwise" if i % 2 else "rowwise"
                    raise refuse_shape(name, buffer, f"no elements, or be None, when {side}=False")


def _allocate(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Tensor:
    return like.new_empty(shape) if strides is None else like.new_empty_strided(shape, strides)


def new_empties(like: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return like.new_empty(0, dtype=CODES), like.new_empty(0, dtype=scale_dtype)


def shared_empties(device: torch.device, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A pair for many eager calls: allocating even nothing takes about as long as a launch."""
    with torch.inference_mode(False):
        return new_empties(torch.empty(0, device=device), scale_dtype)
