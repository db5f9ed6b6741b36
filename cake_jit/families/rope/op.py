"""Rotary position embeddings, alone or after the norms of Q and K. See docs/rope.md."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.rope import plan
from cake_jit.families.rope.plan import FP8_CACHES, NormSettings, Settings
from cake_jit.ops import arguments as check
from cake_jit.ops.op import Op
from cake_jit.ops.views import ANY_STRIDES


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Turns each pair (a, b) into (a cos - b sin, b cos + a sin), with gradients for `q` and `k`.

    Args:
        q: BF16, FP16 or FP32 `[..., D]` of 2 to 4 dimensions, with any strides between its rows.
        k: Like `q`, but for its number of heads.
        cos: `[..., R / 2]`, in `q`'s dtype or float32, which broadcasts against `q` and `k`. The
            first R columns are rotated, and the rest pass through.
        sin: Like `cos`.
        interleaved: Pair i is columns 2i and 2i + 1, rather than i and i + R / 2.
        positions: int32 or int64 `[tokens]`, for `q` of `[tokens, heads, D]`. `cos` and `sin` are
            then tables `[length, R / 2]`. A position outside them gives NaN.
        inplace: Leave the results in `q` and `k`, with no gradient.
    """
    out = _checked_buffers(q, k, cos, sin, inplace)
    q, k = ROPE(q, k, cos, sin, positions, Settings(interleaved), out=out, option="inplace=True")
    return q, k


def norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    interleaved: bool = False,
    positions: Tensor | None = None,
    inplace: bool = False,
    v: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    slots: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head and then `rope`, bit for bit, in one launch.

    The weights, `[D]`, have gradients too. With the arguments below there are none, `q` is
    `[tokens, heads, D]`, and the same launch writes the new `k`, and `v`, into a paged cache.

    Args:
        v: Like `k`.
        k_cache: `[blocks, block size, heads, D]`, with any strides between its rows. It has `k`'s
            dtype, or is FP8 as float8_e4m3fn or uint8.
        v_cache: Like `k_cache`.
        slots: int32 or int64 `[tokens]`: block * block size + place. A token whose slot is negative
            or beyond the cache is not written.
        k_scale: float32, one element. An FP8 cache holds `k` divided by it. By default, 1.
        v_scale: The same for `v`.
    """
    out = _checked_buffers(q, k, cos, sin, inplace)
    inputs = (q, k, cos, sin, positions, q_weight, k_weight)
    settings = NormSettings(interleaved, False, False, eps, weight_offset, round_before_weight)
    caching = (v, slots, k_scale, v_scale)
    if k_cache is None and v_cache is None and all(each is None for each in caching):
        q, k = NORM_ROPE(*inputs, settings, out=out, option="inplace=True")
        return q, k

    k_cache = check.expect_tensor("k_cache", k_cache, *check.FLOATS, *FP8_CACHES.values())
    check.expect_given("v_cache", v_cache)
    if k_cache.dim() != 4:
        raise check.refuse_shape("k_cache", k_cache, "shape [blocks, block size, heads, D]")
    if check.any_requires_grad(q, k, v, q_weight, k_weight):
        raise ValueError("k_cache cannot be used when a tensor requires grad; use torch.no_grad()")
    buffers = (*(out or (None, None)), k_cache, v_cache)
    q, k, _, _ = CACHE(*inputs, *caching, settings, *described(k_cache), True, out=buffers)
    return q, k


def described(cache: Tensor) -> tuple[int, int, str | None]:
    """As `CACHE` takes it."""
    return cache.shape[0], cache.shape[1], _FP8_NAMES.get(cache.dtype)


def _checked_buffers(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inplace: bool
) -> tuple[Tensor, ...]:
    check.expect_given("k", k)
    check.expect_flags(inplace=inplace)
    if check.any_requires_grad(cos, sin):
        raise ValueError("cos and sin must not require grad, since they get none; detach them")
    return (q, k) if inplace else ()


def _save_angles(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    q, k, *angles, ctx.settings = args
    ctx.shapes = q.shape, None if k is None else k.shape
    ctx.save_for_backward(*angles)


def _rotate_back(ctx: Any, *grads: Tensor | None) -> dict[str, Tensor | None]:
    q, k = BACKWARD(*_whole(grads, ctx.shapes), *ctx.saved_tensors, ctx.settings)
    return {"q": q, "k": k}


def _save_inputs(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    *tensors, ctx.settings = args
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, *grads: Tensor | None) -> dict[str, Tensor | None]:
    q, k, *_ = inputs = ctx.saved_tensors
    whole = _whole(grads, (q.shape, None if k is None else k.shape))
    needs_weights = ctx.needs_input_grad[5] or ctx.needs_input_grad[6]
    found = NORM_BACKWARD(*inputs, *whole, ctx.settings, needs_weights)
    return dict(zip(("q", "k", "q_weight", "k_weight"), found, strict=True))


def _whole(
    grads: Sequence[Tensor | None], shapes: Sequence[torch.Size | None]
) -> list[Tensor | None]:
    """With zeros for a result that was not used."""
    like = next(each for each in grads if each is not None)
    return [
        like.new_zeros(shape) if grad is None and shape is not None else grad
        for grad, shape in zip(grads, shapes, strict=True)
    ]


_FP8_NAMES = {dtype: name for name, dtype in FP8_CACHES.items()}
_HEADS = ("q", "k", "v", "cos", "sin", "q_grad", "k_grad", "q_out", "k_out")
_op = partial(Op, strided=dict.fromkeys(_HEADS, ANY_STRIDES))
_forward = partial(_op, out=("q_out", "k_out?"), in_place={"q_out": "q", "k_out": "k"})
ROPE = _forward("rope", plan.rope, save=_save_angles, backward=_rotate_back)
BACKWARD = _op("rope_backward", plan.rope_backward)
NORM_ROPE = _forward("norm_rope", plan.norm_rope, save=_save_inputs, backward=_differentiate)
NORM_BACKWARD = _op("norm_rope_backward", plan.norm_rope_backward)
CACHE = _forward(
    "_norm_rope_cache", plan.norm_rope_cache, out=("q_out", "k_out", "k_cache", "v_cache")
)
