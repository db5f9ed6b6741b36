"""MXFP8: E4M3 codes in blocks of 32 that share one power-of-two (E8M0) scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.quantized import BLOCK, Quantized, swizzled_shape

NAN_SCALE, NAN_CODE = 255, 0x7F


def quantize(x: Tensor, *, rowwise: bool, colwise: bool) -> Quantized:
    row_output = col_output = x.new_empty(0, dtype=torch.float8_e4m3fn)
    row_scales = col_scales = x.new_empty(0, dtype=torch.float8_e8m0fnu)
    matrix = x.flatten(0, -2)
    if rowwise:
        codes, row_scales = _quantize_rows(matrix)
        row_output = codes.view(x.shape)
    if colwise:
        codes, scales = _quantize_rows(matrix.t())
        col_output, col_scales = codes.t(), scales.flatten()
    return Quantized(row_output, col_output, row_scales, col_scales)


def dequantize_rows(codes: Tensor, scales: Tensor) -> Tensor:
    """`codes` is a matrix, and `scales` holds one byte for each block of each of its rows."""
    factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(BLOCK, dim=1)
    return codes.float() * factors[:, : codes.shape[1]]


def swizzle(scales: Tensor) -> Tensor:
    rows, blocks = swizzled_shape(scales.shape[0], scales.shape[1] * BLOCK)
    padded = pad(scales, (0, blocks - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.reshape(rows // 128, 4, 32, blocks // 4, 4).transpose(1, 3).reshape(rows, blocks)


def unswizzle(scales: Tensor, rows: int, cols: int) -> Tensor:
    """The scales of a `rows` x `cols` matrix, indexable by row and block."""
    padded_rows, blocks = swizzled_shape(rows, cols)
    tiles = scales.reshape(padded_rows // 128, blocks // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(padded_rows, blocks)[:rows, : (cols + BLOCK - 1) // BLOCK]


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    rows, cols = matrix.shape
    padded = pad(matrix.float(), (0, -cols % BLOCK))
    blocks = padded.reshape(rows, padded.shape[1] // BLOCK, BLOCK)
    finite = blocks.isfinite().all(dim=2)

    # The smallest e with amax <= 448 * 2^e, where 448 = 0.875 * 2^9.
    amax = blocks.abs().amax(dim=2).where(finite, 0).clamp(min=448 * 2.0**-127)
    mantissa, exponent = torch.frexp(amax)
    e = exponent - 9 + (mantissa > 0.875)

    inverse = ((127 - e) << 23).view(torch.float32)  # 2^-e
    codes = (blocks * inverse[..., None]).to(torch.float8_e4m3fn).view(torch.uint8)
    codes = codes.where(finite[..., None], NAN_CODE).flatten(1)[:, :cols].contiguous()
    scales = (127 + e).where(finite, NAN_SCALE).to(torch.uint8)
    return codes.view(torch.float8_e4m3fn), swizzle(scales).view(torch.float8_e8m0fnu)
