"""Reads quantized values back."""

import math

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape
from cake_jit.ops.outputs import CODES, SCALES
from cake_jit.quantized import BLOCK, swizzled_shape
from cake_jit.reference import mxfp8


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
        scales: The same side's scales, as E8M0 or `uint8`.
        format: `"mxfp8"`.
        scale_layout: `"swizzled"`, the default, or `"linear"`: one row of scales a row of blocks.
        colwise: Whether blocks run along columns.
    """
    if format != "mxfp8":
        raise ValueError(unknown("format", format, ["mxfp8"]))
    if scale_layout not in (None, "swizzled", "linear"):
        raise ValueError(unknown("scale_layout", scale_layout, ["swizzled", "linear"]))
    expect_tensor("values", values, CODES)
    expect_tensor("scales", scales, SCALES, torch.uint8)
    expect_device("scales", scales, values.device)
    if values.dim() < 2:
        raise refuse_shape("values", values, "at least 2 dimensions")

    codes = values.flatten(0, -2).t() if colwise else values.flatten(0, -2)
    rows, cols = codes.shape
    linear = scale_layout == "linear"
    shape = (rows, (cols + BLOCK - 1) // BLOCK) if linear else swizzled_shape(rows, cols)
    if scales.shape not in (shape, (math.prod(shape),)):
        raise refuse_shape("scales", scales, f"shape {list(shape)} or [{math.prod(shape)}]")
    if not linear and not colwise and scales.dim() == 1 and _is_column_major(values):
        raise ValueError("values and scales are laid out as a colwise side; pass colwise=True")
    scales = scales.view(torch.uint8)
    scales = scales.reshape(shape) if linear else mxfp8.unswizzle(scales, rows, cols)
    result = mxfp8.dequantize_rows(codes, scales)
    return (result.t() if colwise else result).reshape(values.shape)


def _is_column_major(values: Tensor) -> bool:
    return values.dim() == 2 and values.t().is_contiguous() and not values.is_contiguous()
