"""Allocates a quantizer's outputs, and fills the gaps of its `out=`."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape
from cake_jit.quantized import Quantized, swizzled_shape

CODES, SCALES = torch.float8_e4m3fn, torch.float8_e8m0fnu

Buffers = Sequence[Tensor | None]
NO_BUFFERS = (None, None, None, None)

_DTYPES = [(CODES,), (CODES,), (SCALES, torch.uint8), (SCALES, torch.uint8)]


def check_buffers(out: object, device: torch.device, rowwise: bool, colwise: bool) -> None:
    if not isinstance(out, tuple | list):
        raise TypeError(f"out must be a Quantized or a tuple of four, got {type(out).__name__}")
    if len(out) != 4:
        raise ValueError(f"out must have four entries, as a Quantized does, got {len(out)}")
    for i, buffer in enumerate(out):
        if buffer is not None:
            name = f"out.{Quantized._fields[i]}"
            if colwise if i % 2 else rowwise:
                expect_tensor(name, buffer, *_DTYPES[i])
                expect_device(name, buffer, device)
            elif not isinstance(buffer, Tensor):
                raise TypeError(f"{name} must be a tensor or None, got {type(buffer).__name__}")
            elif buffer.numel():
                side = "colwise" if i % 2 else "rowwise"
                raise refuse_shape(name, buffer, f"no elements, or be None, when {side}=False")


class Outputs:
    """The outputs for input of `shape` whose rows become `width` wide."""

    def __init__(self, shape: Sequence[int], width: int, rowwise: bool, colwise: bool) -> None:
        leading = tuple(shape)[:-1]
        rows = math.prod(leading)
        self.rowwise, self.colwise = rowwise, colwise
        self.row_shape, self.row_scales_shape = (*leading, width), swizzled_shape(rows, width)
        self.col_shape, self.col_strides = (rows, width), (1, rows)
        self.col_scales_shape = (math.prod(swizzled_shape(width, rows)),)

    def complete(self, out: Buffers, codes: Tensor, scales: Tensor) -> Quantized:
        """Allocates what `out` lacks.

        `codes` and `scales` are zero-size. They give device and dtype, and fill a disabled side.
        """
        row_output, col_output, row_scales, col_scales = out
        if type(out) is Quantized and not (
            row_output is None or col_output is None or row_scales is None or col_scales is None
        ):
            return out
        if row_output is None:
            row_output = codes.new_empty(self.row_shape) if self.rowwise else codes
        if row_scales is None:
            row_scales = scales.new_empty(self.row_scales_shape) if self.rowwise else scales
        if col_output is None:
            shape, strides = self.col_shape, self.col_strides
            col_output = codes.new_empty_strided(shape, strides) if self.colwise else codes
        if col_scales is None:
            col_scales = scales.new_empty(self.col_scales_shape) if self.colwise else scales
        # This is `Quantized(...)` without its Python frame, which shows in a call's host time.
        return tuple.__new__(Quantized, (row_output, col_output, row_scales, col_scales))


def new_empties(like: Tensor, scale_dtype: torch.dtype = SCALES) -> tuple[Tensor, Tensor]:
    return like.new_empty(0, dtype=CODES), like.new_empty(0, dtype=scale_dtype)


@functools.cache
def shared_empties(device: torch.device) -> tuple[Tensor, Tensor]:
    """One pair for all eager calls: allocating even nothing takes about as long as a launch."""
    with torch.inference_mode(False):
        return new_empties(torch.empty(0, device=device))
