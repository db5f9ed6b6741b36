"""PyTorch's GEMMs, into buffers."""

import torch
from torch import Tensor

from cake_jit.formats import ceil_div
from cake_jit.ops.library import is_direct


def padded(width: int) -> int:
    """Rows that start at multiples of 16 bytes let cuBLAS take its fast kernels."""
    return ceil_div(width, 8) * 8


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)


def multiply_into(out: Tensor, a: Tensor, b: Tensor, add: bool, most_widened: int = 0) -> None:
    """`out` is FP32, whatever the factors are. Only CUDA has a GEMM for that.

    The CPU widens them first: about `most_widened` values of `b` at a time, if that is given.
    """
    if a.dtype == out.dtype:
        out.addmm_(a, b, beta=int(add))
    elif out.is_cuda:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        step = ceil_div(most_widened, b.shape[1]) if 0 < most_widened < b.numel() else len(b)
        for i, (left, right) in enumerate(zip(a.split(step, 1), b.split(step), strict=True)):
            out.addmm_(left.float(), right.float(), beta=int(add or i > 0))


def scaled_sum(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """With no FP32 temporary, which for the weight would be as large as its sum."""
    if not is_direct((total, factor), hide_from_profiler=True):
        return (total * factor).to(dtype)
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))
