"""RMSNorm. Each step is one FP32 operation, as docs/numerics.md lists them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.families.gated_act.reference import quantize
from cake_jit.numerics.arithmetic import fma, sum_pairwise
from cake_jit.quantized import Quantized

__all__ = ["add_rms_norm", "add_rms_norm_quantize", "rms_norm", "rms_norm_quantize"]

_GROUP, _RUNNING_SUMS = 128, 32  # a group is of pairs of columns
_NORM = ("weight_offset", "round_before_weight", "round_sum")


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Tensor:
    return _normalize(x.detach().float(), x.dtype, weight, eps, weight_offset, round_before_weight)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    round_sum: bool = True,
) -> tuple[Tensor, Tensor]:
    exact = x.detach().float() + residual.detach().float()
    total = exact.to(x.dtype)
    values = total.float() if round_sum else exact
    return _normalize(values, x.dtype, weight, eps, weight_offset, round_before_weight), total


def rms_norm_quantize(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, **keywords: Any
) -> Quantized:
    norm = {name: keywords.pop(name) for name in _NORM if name in keywords}
    return quantize(rms_norm(x, weight, eps, **norm), **keywords)


def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, **keywords: Any
) -> tuple[Quantized, Tensor]:
    norm = {name: keywords.pop(name) for name in _NORM if name in keywords}
    result, total = add_rms_norm(x, residual, weight, eps, **norm)
    return quantize(result, **keywords), total


def _normalize(
    x: Tensor,
    dtype: torch.dtype,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
) -> Tensor:
    even, odd = pad(x, (0, x.shape[-1] % 2)).unflatten(-1, ((x.shape[-1] + 1) // 2, 2)).unbind(-1)
    squares = _sum(fma(odd, odd, even * even))
    # PyTorch's FP32 square root is not correctly rounded on every CPU; by way of float64 it is.
    root = (squares / torch.full_like(squares, x.shape[-1]) + eps).double().sqrt().float()
    result = x * root.reciprocal()
    result = result.to(dtype).float() if round_first else result
    if weight is not None:
        factor = weight.detach().float()
        result = result * (factor + offset if offset else factor)
    return result.to(dtype)


def _sum(terms: Tensor) -> Tensor:
    width = _GROUP * _RUNNING_SUMS
    running = terms.new_zeros(*terms.shape[:-1], _RUNNING_SUMS)
    for stretch in terms.split(width, -1):
        groups = stretch.shape[-1] // _GROUP + bool(stretch.shape[-1] % _GROUP)
        padded = pad(stretch, (0, groups * _GROUP - stretch.shape[-1]))
        running[..., :groups] += sum_pairwise(padded.unflatten(-1, (groups, _GROUP)))[..., 0]
    return sum_pairwise(running)
