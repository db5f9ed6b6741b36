"""The quantized formats. Every tensor here is a stack of matrices, one for each expert."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit import formats
from cake_jit.formats import AMAX_FLOOR, E2M1X2, E4M3, E8M0, FORMATS, ceil_div

NAN_CODE = 0x7F
_LARGEST = {E4M3: 448.0, E2M1X2: 6.0}


def quantize_rows(
    x: Tensor,
    live: Tensor,
    format: str,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and float32 scales by row and block. `live` is false where `x` is padding."""
    x, kind = x.float(), FORMATS[format]
    if kind.is_given:
        assert scale is not None
        scales = scale.detach().reshape(-1, 1, 1).expand(len(x), 1, 1)
        scaled = (x * scales.reciprocal()).where(x.isfinite(), torch.nan)
    else:
        amax = _block_maxima(x.abs(), format)
        if kind.has_global_scale:
            scales, inverses = _nvfp4_scales(amax, _global_scale(scale, x))
        else:
            is_mx, largest = kind.scales == E8M0, _LARGEST[kind.codes]
            scales = _mx_scales(amax, largest) if is_mx else _scales(amax, amax_floor, pow2_scales)
            scales = scales.where(amax.isfinite(), torch.nan)
            inverses = scales.reciprocal()
        scaled = x * _spread(inverses, format, x.shape)
        if x.shape[2]:
            scales = scales.where(_block_maxima(live.expand(x.shape).float(), format) > 0, 0)
    return _to_e2m1(scaled) if kind.codes == E2M1X2 else _to_e4m3(scaled), scales


def lay_out(scales: Tensor, format: str, layout: str) -> Tensor:
    """From float32 scales by row and block to what a quantizer stores."""
    experts, rows, blocks = scales.shape
    exponents = (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    if (dtype := FORMATS[format].scales) != torch.float32:
        stored = exponents if dtype == E8M0 else _to_e4m3(scales).view(torch.uint8)
        return (swizzle(stored) if layout == "swizzled" else stored).view(dtype)
    if layout == "linear":
        return scales.clone(memory_format=torch.contiguous_format)
    if layout == "packed":
        fours = pad(exponents, (0, -blocks % 4)).reshape(experts, rows, ceil_div(blocks, 4), 4)
        scales = (fours.int() << torch.arange(0, 32, 8, device=scales.device)).sum(3).int()
    pitch = rows if layout == "column_major" else ceil_div(rows, 4) * 4
    return scales.new_empty_strided(scales.shape, (scales.shape[2] * pitch, 1, pitch)).copy_(scales)


def dequantize_rows(
    codes: Tensor, scales: Tensor, format: str, layout: str, scale: Tensor | None = None
) -> Tensor:
    """FP4 codes may be `uint8`."""
    kind = FORMATS[format]
    values = _from_e2m1(codes) if kind.codes == E2M1X2 else codes.float()
    rows, blocks = formats.scale_count(format, *values.shape[1:])
    if layout == "packed":
        shifts = torch.arange(0, 32, 8, device=scales.device)
        scales = _power_of((scales[..., None] >> shifts & 255).flatten(2)[..., :blocks])
        scales = scales.where(scales != 2.0**-127, 0)
    elif kind.scales != torch.float32:
        stored = scales.view(torch.uint8)
        stored = unswizzle(stored, rows, blocks) if layout == "swizzled" else stored
        if kind.has_global_scale:
            scales = stored.view(E4M3).float() * _global_scale(scale, values).reciprocal()
        else:
            scales = _power_of(stored)
    return values * _spread(scales, format, values.shape)


def swizzle(scales: Tensor) -> Tensor:
    experts, (rows, blocks) = len(scales), formats.swizzled_shape(*scales.shape[1:])
    padded = pad(scales, (0, blocks - scales.shape[2], 0, rows - scales.shape[1]))
    tiles = padded.reshape(experts, rows // 128, 4, 32, blocks // 4, 4)
    return tiles.transpose(2, 4).reshape(experts, rows, blocks)


def unswizzle(scales: Tensor, rows: int, blocks: int) -> Tensor:
    down, across = formats.swizzled_shape(rows, blocks)
    tiles = scales.reshape(len(scales), down // 128, across // 4, 32, 4, 4)
    return tiles.transpose(2, 4).reshape(len(scales), down, across)[:, :rows, :blocks]


def _block_shape(format: str, cols: int) -> tuple[int, int]:
    return FORMATS[format].block_rows or 1, FORMATS[format].block or max(cols, 1)


def _block_maxima(magnitudes: Tensor, format: str) -> Tensor:
    experts, rows, cols = magnitudes.shape
    (down, across), (tall, wide) = (
        formats.scale_count(format, rows, cols),
        _block_shape(format, cols),
    )
    padded = pad(magnitudes, (0, across * wide - cols, 0, down * tall - rows))
    return padded.reshape(experts, down, tall, across, wide).amax(dim=(2, 4))


def _spread(scales: Tensor, format: str, shape: torch.Size) -> Tensor:
    """Each value's scale, or what broadcasts to it."""
    if FORMATS[format].block is None:
        return scales
    tall, wide = _block_shape(format, shape[2])
    return scales.repeat_interleave(tall, 1).repeat_interleave(wide, 2)[:, : shape[1], : shape[2]]


def _to_e4m3(x: Tensor) -> Tensor:
    codes = x.clamp(-448, 448).to(E4M3).view(torch.uint8)
    return codes.where(~x.isnan(), NAN_CODE).contiguous().view(E4M3)


def _to_e2m1(x: Tensor) -> Tensor:
    """Counts the midpoints below each magnitude. A tie goes to the even code, and NaN to 6."""
    v = x.abs().nan_to_num(6)
    passed = [v > 0.25, v >= 0.75, v > 1.25, v >= 1.75, v > 2.5, v >= 3.5, v > 5]
    codes = sum(passed, (x.signbit() & ~x.isnan()).to(torch.uint8) * 8)
    return (codes[..., ::2] + codes[..., 1::2] * 16).contiguous().view(E2M1X2)


def _from_e2m1(pairs: Tensor) -> Tensor:
    pairs = pairs.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    steps = (codes & 7).float()
    magnitudes = torch.maximum(torch.maximum(steps / 2, steps - 2), steps * 2 - 8)
    return magnitudes.where(codes < 8, -magnitudes)


def _global_scale(scale: Tensor | None, like: Tensor) -> Tensor:
    return like.new_ones(1, 1, 1) if scale is None else scale.detach().reshape(-1, 1, 1)


def _nvfp4_scales(amax: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The scales, and what each one's block is multiplied by."""
    scales = _to_e4m3(amax * (global_scale * (1 / 6)) + amax * 0).float()  # NaN unless finite
    inverses = (scales * global_scale.reciprocal()).reciprocal()
    return scales, inverses.clamp(max=torch.finfo(torch.float32).max)


def _mx_scales(amax: Tensor, largest: float) -> Tensor:
    """2^e for the smallest e >= -127 with amax <= largest * 2^e."""
    mantissa, exponent = torch.frexp(amax.nan_to_num(0, 0).clamp(min=largest * 2.0**-127))
    top_mantissa, top_exponent = math.frexp(largest)
    return _power_of(127 + exponent - top_exponent + (mantissa > top_mantissa))


def _scales(amax: Tensor, amax_floor: float, pow2_scales: bool) -> Tensor:
    # Given a Python number, PyTorch would multiply by its reciprocal.
    scales = amax.clamp(min=amax_floor) / torch.full_like(amax, 448)
    if pow2_scales:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return scales


def _power_of(exponents: Tensor) -> Tensor:
    """What E8M0 bytes stand for. Inductor has no such conversion on the CPU."""
    bits = exponents.int() << 23
    return bits.where((bits > 0) & (exponents < 255), bits | 1 << 22).view(torch.float32)
