"""What the ops that quantize have in common: their outputs, and the checks of their scaling."""

import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from cake_jit import formats
from cake_jit.formats import AMAX_FLOOR, BYTES_WILL_DO, FORMATS, Buffer
from cake_jit.ops.arguments import expect_device, expect_number, expect_tensor, refuse_shape
from cake_jit.ops.launch import Buffers, Output
from cake_jit.quantized import Quantized


class _Written(Output):
    def check(self, buffer: object, device: torch.device) -> None:
        """Shapes and strides are left to the binding."""
        dtypes = (self.dtype, torch.uint8) if self.dtype in BYTES_WILL_DO else (self.dtype,)
        expect_device(self.name, expect_tensor(self.name, buffer, *dtypes), device)


class _Disabled(Output):
    is_written = False

    def check(self, buffer: object, device: torch.device) -> None:
        _expect_disabled(self.name, buffer)


def quantized_outputs(
    shape: Sequence[int],
    format: str,
    layout: str,
    rowwise: bool = True,
    colwise: bool = False,
    stacked: bool = False,
    pad_to: int = 1,
) -> list[Output]:
    """The four of a `Quantized` of values of `shape`. If `stacked`, its first size is experts."""
    rows, cols = shape[1] if stacked else math.prod(shape[:-1]), shape[-1]
    codes, per_byte = FORMATS[format].codes, FORMATS[format].codes_per_byte
    padded = _padded_rows(rows, pad_to)
    if per_byte > 1:
        _expect_whole_blocks(format, cols, padded if colwise else 0)
    per_expert = [
        Buffer((padded // per_byte, cols), (1, padded // per_byte)),
        formats.scales_of(format, layout, rows, cols),
        formats.scales_of(format, layout, padded, cols, colwise=True),
    ]
    buffers = [Buffer((*shape[:-1], cols // per_byte), None)]
    buffers += [each.stacked(shape[0]) if stacked else each for each in per_expert]
    dtypes = [codes, codes, *[formats.scale_dtype(format, layout)] * 2]
    return [
        _Written(f"out.{name}", buffer.shape, dtype, buffer.strides)
        if is_enabled
        else _Disabled(f"out.{name}", (0,), dtype)
        for name, buffer, dtype, is_enabled in zip(
            Quantized._fields, buffers, dtypes, [rowwise, colwise] * 2, strict=True
        )
    ]


def _padded_rows(rows: int, pad_to: int) -> int:
    if type(pad_to) is not int:
        raise TypeError(f"pad_to must be an integer, got {type(pad_to).__name__}")
    if pad_to not in formats.PAD_TO:
        raise ValueError(f"pad_to must be 1, 16, 32, 64 or 128, got {pad_to}")
    return formats.ceil_div(rows, pad_to) * pad_to


def _expect_whole_blocks(format: str, cols: int, colwise_rows: int) -> None:
    block = FORMATS[format].block or 1
    if cols % block:
        raise ValueError(f"K must be a multiple of {block} in format {format!r}, got {cols}")
    if colwise_rows % block:
        raise ValueError(
            f"M must be a multiple of {block} for a colwise side in format {format!r}, got "
            f"{colwise_rows}; pass pad_to={block}"
        )


def four_buffers(out: Any) -> Buffers:
    """A quantizer's `out=`."""
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out must be a Quantized or a tuple of four, got {type(out).__name__}")
    if len(out) != 4:
        raise ValueError(f"out must have four entries, as a Quantized does, got {len(out)}")
    return out


def as_quantized(results: Sequence[Any], out: Buffers | None) -> Quantized:
    """Of the first four results. That is `out` itself, if it lacked none."""
    if type(out) is Quantized and all(map(is_, out, results)):
        return out
    return Quantized(results[0], results[1], results[2], results[3])


def rowwise_buffers(out: Any) -> Buffers:
    """The codes and scales of `out=`, for an op that has no colwise side."""
    codes, col_output, scales, col_scales = four_buffers(out)
    _expect_disabled("out.col_output", col_output)
    _expect_disabled("out.col_scales", col_scales)
    return codes, scales


def rowwise_quantized(codes: Tensor, scales: Tensor, out: Buffers | None) -> Quantized:
    col_output, col_scales = (None, None) if out is None else (out[1], out[3])
    col_output = codes.new_empty(0) if col_output is None else col_output
    col_scales = scales.new_empty(0) if col_scales is None else col_scales
    return as_quantized((codes, col_output, scales, col_scales), out)


def _expect_disabled(name: str, buffer: object) -> None:
    if buffer is not None and not isinstance(buffer, Tensor):
        raise TypeError(f"{name} must be a tensor or None, got {type(buffer).__name__}")
    if buffer is not None and buffer.numel():
        side = "colwise" if ".col" in name else "rowwise"
        raise refuse_shape(name, buffer, f"no elements, or be None, when {side}=False")


def checked_scaling(
    format: str, layout: str | None, amax_floor: float, pow2_scales: bool
) -> tuple[object, ...]:
    """As a binding takes them. None, for a default, is the quickest to pass."""
    is_packed = formats.layout_of(format, layout) == "packed"
    expect_number("amax_floor", amax_floor, 1e-30, 1e30)
    is_default, kind = amax_floor == AMAX_FLOOR, FORMATS[format]
    if not is_default and (kind.scales != torch.float32 or kind.is_given):
        raise not_offered("amax_floor", format, "fp8_block, fp8_block_2d and fp8_row")
    if pow2_scales and (kind.is_given or kind.has_global_scale):
        raise not_offered("pow2_scales", format, "the formats that take no scale=")
    if is_packed and not pow2_scales:
        raise ValueError("scale_layout='packed' holds only exponents; pass pow2_scales=True")
    return layout, None if is_default else float(amax_floor), pow2_scales or None


def check_given_scale(
    format: str, scale: Tensor | None, device: torch.device, experts: int | None = None
) -> None:
    kind = FORMATS[format]
    if scale is None:
        if kind.is_given:
            raise ValueError(f"format {format!r} needs scale=, a float32 tensor on the device")
        return
    if not (kind.is_given or kind.has_global_scale):
        raise not_offered("scale", format, "fp8_tensor and nvfp4")
    expect_device("scale", expect_tensor("scale", scale, torch.float32), device)
    if scale.numel() != 1 and scale.numel() != experts:
        must = "one element" + ("" if experts is None else ", or one for each expert")
        raise refuse_shape("scale", scale, must)


def copy_given_scale(inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """A launch's `after`, as no kernel runs to do it if there are no values.

    The scale is the last input, and the first float32 result is for it.
    """
    if not inputs[0].numel():
        scales = next(each for each in results if each.dtype == torch.float32)
        scales.view(-1).copy_(inputs[-1].detach().flatten())


def not_offered(what: str, format: str, where: str) -> ValueError:
    return ValueError(f"{what} is not offered with format {format!r}, only with {where}")
