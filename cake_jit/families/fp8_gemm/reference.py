"""A linear layer on FP8 blocks. Its GEMM may add in any order, so it has a tolerance."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from cake_jit.families.fp8_gemm.call import Pair
from cake_jit.families.gated_act.dequantize import dequantize
from cake_jit.families.gated_act.reference import quantize
from cake_jit.ops.views import as_matrix
from cake_jit.quantized import Quantized

__all__ = ["fp8_linear"]


def fp8_linear(
    x: Tensor | Quantized,
    weight: Pair,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The gradient passes straight through the quantization of `x`."""
    if isinstance(x, Quantized):
        layout = "packed" if x.row_scales.dtype == torch.int32 else None
        values = dequantize(x.row_output, x.row_scales, format="fp8_block", scale_layout=layout)
        values, dtype = values.double(), dtype or torch.bfloat16
    else:
        q = quantize(as_matrix(x.detach()), format="fp8_block")
        values = dequantize(q.row_output, q.row_scales, format="fp8_block").view(x.shape)
        values, dtype = values.double() + (x - x.detach()), x.dtype
    exact = dequantize(*weight, format="fp8_block_2d").double()
    return linear(values, exact, None if bias is None else bias.double()).to(dtype)


def project(x: Any, weight: Any, bias: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """By either kind of weight."""
    if isinstance(weight, Tensor):
        return linear(x, weight, bias)
    return fp8_linear(x, weight, bias, dtype=dtype)
