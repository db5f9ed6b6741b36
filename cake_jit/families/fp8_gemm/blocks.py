"""Into FP8 blocks, and out of them."""

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm.call import BLOCK, Tokens, Weight
from cake_jit.families.gated_act import op as gated_act
from cake_jit.families.gated_act import plan, ungated
from cake_jit.formats import ceil_div
from cake_jit.ops.views import as_matrix

_COLUMN_MAJOR = plan.Settings(format="fp8_block", scale_layout="column_major_aligned")
_ROW_MAJOR = plan.Settings(format="fp8_block", scale_layout="linear")


def token_matrix(values: Tensor, scales: Tensor | None) -> Tokens:
    """With the leading dimensions flattened, and the scales in float32."""
    if scales is None:
        return Tokens(as_matrix(values))
    scales = as_matrix(scales)
    if scales.dtype == torch.int32:  # four exponents in each word
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=scales.device)
        exponents = (scales[..., None] >> shifts & 255).flatten(1)
        scales = (exponents << 23).view(torch.float32)[:, : ceil_div(values.shape[-1], BLOCK)]
    return Tokens(as_matrix(values), scales)


def quantized(x: Tokens, for_gather: bool = False) -> Tokens:
    """A kernel that gathers rows reads each one's scales together."""
    if x.scales is not None:
        return x
    settings = _ROW_MAJOR if for_gather else _COLUMN_MAJOR
    results = gated_act.QUANTIZE.run((x.values, None, None, None, None, None, None, settings))
    return Tokens(results[0], results[2])


def activated(x: Tensor, up: Tensor | None, settings: plan.Settings, gated: bool = True) -> Tokens:
    op = gated_act.ACTIVATE_QUANTIZE if gated else ungated.ACT_QUANTIZE
    results = op.run((x, up, None, None, None, None, None, settings._replace(format="fp8_block")))
    return Tokens(results[0], results[2])


def dequantized_tokens(x: Tokens, dtype: torch.dtype) -> Tensor:
    """The values that a GEMM multiplies."""
    codes, scales = quantized(x)
    assert scales is not None
    return _scaled(codes, scales, dtype)


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    by_row = weight.scales.repeat_interleave(BLOCK, -2)[..., : weight.codes.shape[-2], :]
    return _scaled(weight.codes, by_row, dtype)


def _scaled(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Every dtype holds a code exactly, so this rounds once, and makes no FP32 copy."""
    values, whole = codes.to(dtype, memory_format=torch.contiguous_format), codes.shape[-1] // BLOCK
    values[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, None])
    if codes.shape[-1] % BLOCK:
        values[..., whole * BLOCK :].mul_(scales[..., whole:])
    return values
