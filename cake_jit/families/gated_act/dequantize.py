"""Reads quantized values back."""

import math

import torch
from torch import Tensor

from cake_jit import formats
from cake_jit.formats import BYTES_WILL_DO, FORMATS
from cake_jit.numerics.quantization import dequantize_rows
from cake_jit.ops import library
from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape
from cake_jit.ops.quantizing import check_given_scale, not_offered

# Inductor cannot read E8M0 or FP4, even through a view.
_BYTES_OP = library.define(
    "_scale_bytes(Tensor scales) -> Tensor",
    lambda scales: scales.view(torch.uint8).clone(),
    lambda scales: torch.empty_like(scales, dtype=torch.uint8),
)


def dequantize(
    values: Tensor,
    scales: Tensor,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    colwise: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """Code times scale, as float32 with a value for each code. Plain PyTorch, meant for checking.

    Args:
        values: A `row_output`, or with `colwise=True` a `col_output`.
        scales: The same side's scales. E8M0 scales and FP4 codes may be `uint8`.
        format: As it was given to the quantizer.
        scale_layout: Likewise.
        colwise: Whether blocks run along columns.
        scale: NVFP4's global scale, as it was given to the quantizer.
    """
    layout = formats.layout_of(format, scale_layout)
    kind, dtype = FORMATS[format], formats.scale_dtype(format, layout)
    values, scales = _readable("values", values, kind.codes), _readable("scales", scales, dtype)
    expect_device("scales", scales, values.device)
    if values.dim() < 2:
        raise refuse_shape("values", values, "at least 2 dimensions")
    if colwise and not kind.has_colwise:
        raise ValueError(f"format {format!r} has no colwise side")
    if kind.has_colwise and not colwise and _is_colwise(values, scales, format, layout):
        raise ValueError("values and scales are laid out as a colwise side; pass colwise=True")

    stacked = values.dim() == 3 and (colwise or scales.dim() == 3)
    codes = values if stacked else values.flatten(0, -2)[None]
    experts = len(codes)
    if scale is not None and not kind.has_global_scale:
        raise not_offered("scale", format, "nvfp4")
    if scale is not None:
        check_given_scale(format, scale, values.device, experts if stacked else None)
    shape = _scales_shape(codes, format, layout, colwise)
    shape = (experts, *shape) if stacked else shape
    if scales.shape != shape and (scales.dim() > 1 or scales.numel() != math.prod(shape)):
        raise refuse_shape("scales", scales, f"shape {list(shape)} or [{math.prod(shape)}]")
    scales = scales.reshape(shape if stacked else (1, *shape))
    result = dequantize_rows(codes.mT if colwise else codes, scales, format, layout, scale)
    if not colwise:
        return result.reshape(*values.shape[:-1], result.shape[-1])
    return result.mT.reshape(
        *values.shape[:-2], values.shape[-2] * kind.codes_per_byte, values.shape[-1]
    )


def _readable(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in BYTES_WILL_DO:
        return expect_tensor(name, tensor, dtype)
    is_typed = expect_tensor(name, tensor, dtype, torch.uint8).dtype == dtype
    return (
        _BYTES_OP(tensor)
        if is_typed and torch.compiler.is_compiling()
        else tensor.view(torch.uint8)
    )


def _scales_shape(codes: Tensor, format: str, layout: str, colwise: bool) -> tuple[int, ...]:
    (rows, cols), per_byte = codes.shape[-2:], FORMATS[format].codes_per_byte
    rows, cols = (rows * per_byte, cols) if colwise else (rows, cols * per_byte)
    return formats.scales_of(format, layout, rows, cols, colwise).shape


def _is_colwise(values: Tensor, scales: Tensor, format: str, layout: str) -> bool:
    """A colwise side's scales may have the very shape that a rowwise side's would."""
    if values.is_contiguous() or not values.mT.is_contiguous():
        return False
    return scales.shape == (*values.shape[:-2], *_scales_shape(values, format, layout, True))
