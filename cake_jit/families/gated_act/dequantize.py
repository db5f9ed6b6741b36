"""Reads quantized values back."""

import math

import torch
from torch import Tensor

from cake_jit import formats
from cake_jit.formats import E8M0, FORMATS
from cake_jit.numerics import fp8
from cake_jit.ops import library
from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape

# Inductor cannot read E8M0, even through a view.
_BYTES_OP = library.define(
    "_scale_bytes(Tensor scales) -> Tensor",
    lambda scales: scales.view(torch.uint8).clone(memory_format=torch.contiguous_format),
    lambda scales: scales.new_empty(scales.shape, dtype=torch.uint8),
)


def dequantize(
    values: Tensor,
    scales: Tensor,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    colwise: bool = False,
) -> Tensor:
    """Code times scale, as float32 in the shape of `values`. Plain PyTorch, meant for checking.

    Args:
        values: A `row_output`, or with `colwise=True` a `col_output`.
        scales: The same side's scales. MXFP8's may be `uint8`.
        format: As it was given to the quantizer.
        scale_layout: Likewise.
        colwise: Whether blocks run along columns.
    """
    layout = formats.layout_of(format, scale_layout)
    dtype = formats.scale_dtype(format, layout)
    expect_tensor("values", values, FORMATS[format].codes)
    expect_tensor("scales", scales, *([E8M0, torch.uint8] if dtype == E8M0 else [dtype]))
    expect_device("scales", scales, values.device)
    if values.dim() < 2:
        raise refuse_shape("values", values, "at least 2 dimensions")
    if FORMATS[format].block is None and colwise:
        raise ValueError(f"format {format!r} has no colwise side")
    if FORMATS[format].block and not colwise and _is_colwise(values, scales, format, layout):
        raise ValueError("values and scales are laid out as a colwise side; pass colwise=True")

    stacked = values.dim() == 3 and (colwise or scales.dim() == 3)
    codes = values if stacked else values.flatten(0, -2)[None]
    experts, rows, cols = codes.shape
    shape = formats.scales_of(format, layout, rows, cols, colwise).shape
    shape = (experts, *shape) if stacked else shape
    if scales.shape != shape and (scales.dim() > 1 or scales.numel() != math.prod(shape)):
        raise refuse_shape("scales", scales, f"shape {list(shape)} or [{math.prod(shape)}]")
    if scales.dtype == E8M0 and torch.compiler.is_compiling():
        scales = _BYTES_OP(scales)
    scales = scales.reshape(shape if stacked else (1, *shape))
    result = fp8.dequantize_rows(codes.mT if colwise else codes, scales, format, layout)
    return (result.mT if colwise else result).reshape(values.shape)


def _is_colwise(values: Tensor, scales: Tensor, format: str, layout: str) -> bool:
    """A colwise side's scales may have the very shape that a rowwise side's would."""
    if values.is_contiguous() or not values.mT.is_contiguous():
        return False
    rows, cols = values.shape[-2:]
    shape = formats.scales_of(format, layout, rows, cols, colwise=True).shape
    return scales.shape == (*values.shape[:-2], *shape)
