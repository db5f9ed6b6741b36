"""RoPE. Each step is one FP32 operation, as docs/numerics.md lists them."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.families.gated_act.reference import quantize
from cake_jit.families.rms_norm.reference import rms_norm
from cake_jit.numerics.arithmetic import fma

__all__ = ["norm_rope", "rope"]


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if positions is not None:
        cos, sin = look_up(cos, positions), look_up(sin, positions)
    cos, sin = per_column(cos, interleaved), per_column(sin, interleaved)
    return rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved)


def norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    v: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    slots: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    **norm: Any,
) -> tuple[Tensor, Tensor]:
    q, k = rms_norm(q, q_weight, eps, **norm), rms_norm(k, k_weight, eps, **norm)
    q, k = rope(q, k, cos, sin, interleaved=interleaved, positions=positions)
    for values, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if values is not None and cache is not None and slots is not None:
            write_cache(values, cache, slots, scale)
    return q, k


def look_up(table: Tensor, positions: Tensor) -> Tensor:
    """`[tokens, 1, columns]`, with NaN for a position outside the table."""
    is_inside = (positions >= 0) & (positions < len(table))
    with_nan = torch.nn.functional.pad(table, (0, 0, 0, 1), value=torch.nan)
    return with_nan[positions.where(is_inside, -1), None]


def per_column(angles: Tensor, interleaved: bool) -> Tensor:
    return angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles, angles], -1)


def partners(x: Tensor, interleaved: bool) -> Tensor:
    """(-b, a) for each pair (a, b)."""
    pairs, side = x.shape[-1] // 2, -1 if interleaved else -2
    a, b = x.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    return torch.stack([-b, a], side).flatten(-2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The angles are for each column."""
    rotated, rest = x.detach().float().tensor_split([cos.shape[-1]], -1)
    turned = fma(rotated, cos.float(), partners(rotated, interleaved) * sin.float())
    return torch.cat([turned, rest], -1).to(x.dtype)


def write_cache(values: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    if cache.dtype.itemsize == 1:
        scale = values.new_ones((), dtype=torch.float32) if scale is None else scale
        codes = quantize(values, format="fp8_tensor", scale=scale).row_output
        values, cache = codes.view(torch.uint8), cache.view(torch.uint8)
    blocks, size = cache.shape[:2]
    is_written = (slots >= 0) & (slots < blocks * size)
    cache[slots[is_written] // size, slots[is_written] % size] = values[is_written]
