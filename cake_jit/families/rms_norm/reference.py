"""The norms. Each step is one FP32 operation, as docs/numerics.md lists them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.families.gated_act.reference import quantize
from cake_jit.numerics.activations import silu
from cake_jit.numerics.arithmetic import fma, sum_pairwise
from cake_jit.quantized import Quantized

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "layer_norm",
    "rms_norm",
    "rms_norm_quantize",
]

_GROUP, _RUNNING_SUMS = 128, 32  # a group is of pairs of columns
_NORM = ("weight_offset", "round_before_weight", "round_sum")


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    gate: Tensor | None = None,
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    values = x.detach().float()
    if gate is not None and gate_first:
        values = values * silu(gate.detach().float())
    groups = values if group_size is None else values.unflatten(-1, (-1, group_size))
    normalized = _normalize(groups, eps).view_as(x)
    result = _weighted(normalized, x.dtype, weight, weight_offset, round_before_weight)
    if gate is not None and not gate_first:
        result = result * silu(gate.detach().float())
    return result.to(x.dtype)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    return _layer_norm(x.detach().float(), x.dtype, weight, bias, eps, weight_offset)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    round_sum: bool = True,
) -> tuple[Tensor, Tensor]:
    values, total = _add(x, residual, round_sum)
    return _layer_norm(values, x.dtype, weight, bias, eps, weight_offset), total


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
    values, total = _add(x, residual, round_sum)
    result = _weighted(_normalize(values, eps), x.dtype, weight, weight_offset, round_before_weight)
    return result.to(x.dtype), total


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


def _add(x: Tensor, residual: Tensor, round_sum: bool) -> tuple[Tensor, Tensor]:
    """What is normalized, and the sum that is returned."""
    exact = x.detach().float() + residual.detach().float()
    total = exact.to(x.dtype)
    return total.float() if round_sum else exact, total


def _layer_norm(
    x: Tensor,
    dtype: torch.dtype,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
) -> Tensor:
    for _ in range(2 if dtype == torch.float32 else 1):
        x = x - _mean_product(x, torch.ones_like(x))
    if bias is None:
        return _weighted(_normalize(x, eps), dtype, weight, offset, False).to(dtype)
    factor = _weighted(torch.ones_like(x), dtype, weight, offset, False)
    return fma(_normalize(x, eps), factor, bias.detach().float()).to(dtype)


def _normalize(x: Tensor, eps: float) -> Tensor:
    # PyTorch's FP32 square root is not correctly rounded on every CPU; by way of float64 it is.
    return x * (_mean_product(x, x) + eps).double().sqrt().float().reciprocal()


def _weighted(
    x: Tensor, dtype: torch.dtype, weight: Tensor | None, offset: float, round_first: bool
) -> Tensor:
    x = x.to(dtype).float() if round_first else x
    if weight is None:
        return x
    factor = weight.detach().float()
    return x * (factor + offset if offset else factor)


def _mean_product(a: Tensor, b: Tensor) -> Tensor:
    width = a.shape[-1]
    (a_even, a_odd), (b_even, b_odd) = (
        pad(each, (0, width % 2)).unflatten(-1, ((width + 1) // 2, 2)).unbind(-1) for each in (a, b)
    )
    total = _sum(fma(a_odd, b_odd, a_even * b_even))
    return total / torch.full_like(total, width)


def _sum(terms: Tensor) -> Tensor:
    width = _GROUP * _RUNNING_SUMS
    running = terms.new_zeros(*terms.shape[:-1], _RUNNING_SUMS)
    for stretch in terms.split(width, -1):
        groups = stretch.shape[-1] // _GROUP + bool(stretch.shape[-1] % _GROUP)
        padded = pad(stretch, (0, groups * _GROUP - stretch.shape[-1]))
        running[..., :groups] += sum_pairwise(padded.unflatten(-1, (groups, _GROUP)))[..., 0]
    return sum_pairwise(running)
