"""What the plans of all the norms have in common."""

import torch
from torch import Tensor

from cake_jit.jit.family import Value
from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Output
from cake_jit.ops.views import rows_of

_MAX_WIDTH = 2**21  # kMaxCols of problem.h
_CPU_PARTS = 64
_COLUMNS_PER_SM = 16384  # of the weight's gradient, that backward's CTAs hold between them
_MAX_CTAS_PER_SM = 4


def checked_numbers(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, min_rank: int = 1
) -> tuple[float, float]:
    """Checks all four, and returns the last two as a binding takes them."""
    check.expect_rows("x", x, min_rank)
    if x.shape[-1] > _MAX_WIDTH:
        raise check.refuse_shape("x", x, "at most 2^21 columns")
    if weight is not None:
        check.expect_like("weight", weight, x, x.shape[-1:], torch.float32)
    elif weight_offset:
        raise ValueError("weight_offset needs a weight, got None")
    return (
        check.expect_number("eps", eps, 0, 1e30),
        check.expect_number("weight_offset", weight_offset, -1e30, 1e30),
    )


def options_of(
    dtype: torch.dtype, weight: torch.dtype | None, round_before_weight: bool
) -> dict[str, Value]:
    kind = "none" if weight is None else "same" if weight == dtype else "fp32"
    rounds = round_before_weight and dtype != torch.float32
    return {"dtype": FLOATS[dtype], "weight": kind, "round_before_weight": rounds}


def layer_options(dtype: torch.dtype, weight: torch.dtype | None, bias: bool) -> dict[str, Value]:
    options = options_of(dtype, weight, False)
    return {"dtype": options["dtype"], "weight": options["weight"], "bias": bias}


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def workspace(x: Tensor, vectors: int) -> Output | None:
    """A part of that many gradients for every CTA that can be resident, or task of the CPU."""
    parts, width = _CPU_PARTS, x.shape[-1]
    if x.is_cuda:
        per_sm = min(max(_COLUMNS_PER_SM // max(width, 1), 1), _MAX_CTAS_PER_SM)
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count
        parts = max(min(per_sm * sms, rows_of(x)), 1)
    return Output("workspace", (parts, vectors * width), torch.float32) if vectors else None
