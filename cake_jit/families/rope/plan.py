"""Checks a call of the family, and says what to launch for it."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.families.rms_norm.call import dtype_of, options_of
from cake_jit.jit.family import Value
from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output, like

MAX_WIDTH = 2**13  # kMaxCols of problem.h
FP8_CACHES = {"e4m3": torch.float8_e4m3fn, "uint8": torch.uint8}
_CPU_PARTS, _MAX_CTAS_PER_SM = 64, 4


class Settings(NamedTuple):
    """With `by_token`, results of `[batch, heads, tokens, D]` lie in memory token by token."""

    interleaved: bool = False
    per_column: bool = False
    by_token: bool = False


class NormSettings(NamedTuple):
    interleaved: bool = False
    per_column: bool = False
    by_token: bool = False
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False


def rotation_options(
    dtype: torch.dtype, angles: torch.dtype, settings: Settings | NormSettings
) -> dict[str, Value]:
    return {
        "dtype": FLOATS[dtype],
        "angles": "same" if angles == dtype else "fp32",
        "interleaved": settings.interleaved,
        "per_column": settings.per_column,
    }


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    settings: Settings,
) -> Launch:
    _check_heads(q, k)
    _check_angles(q, cos, sin, settings.per_column)
    if positions is None:
        tokens = _check_broadcast(q, k, cos)
    else:
        tokens = _expect_per_token("positions", positions, q, k)
        if cos.dim() != 2:
            raise check.refuse_shape("cos", cos, "shape [length, R / 2] with positions")
    options = rotation_options(q.dtype, cos.dtype, settings)
    outputs = [_result("q_out", q, settings.by_token), _result("k_out", k, settings.by_token)]
    return Launch("rope.fwd", q.shape[-1], options, (), outputs, rows=tokens)


def rope_backward(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    settings: Settings,
) -> Launch:
    """`q` and `k` are the results' gradients."""
    return rope(q, k, cos, sin, positions, settings)._replace(form="rope.bwd")


def norm_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: NormSettings,
) -> Launch:
    launch = rope(q, k, cos, sin, positions, Settings(*settings[:3]))
    if q_weight is not None:
        check.expect_like("q_weight", q_weight, q, q.shape[-1:], torch.float32)
        if k is not None:
            check.expect_like("k_weight", k_weight, q_weight, q.shape[-1:])
    elif k_weight is not None or settings.weight_offset:
        raise ValueError("q_weight must not be None beside a k_weight or a weight_offset")
    numbers = (
        check.expect_number("eps", settings.eps, 0, 1e30),
        check.expect_number("weight_offset", settings.weight_offset, -1e30, 1e30),
    )
    norm = options_of(q.dtype, dtype_of(q_weight), settings.round_before_weight)
    return launch._replace(
        form="rope.norm_fwd", options={**launch.options, **norm}, scalars=numbers
    )


def norm_rope_backward(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_grad: Tensor,
    k_grad: Tensor | None,
    settings: NormSettings,
    needs_weights: bool,
) -> Launch:
    launch = norm_rope(q, k, cos, sin, positions, q_weight, k_weight, settings)
    weight_grads = [like("q_weight_grad", q_weight), like("k_weight_grad", k_weight)]
    return launch._replace(
        form="rope.norm_bwd",
        outputs=[*launch.outputs, *(weight_grads if needs_weights else [None, None])],
        workspace=partial(_workspace, q, needs_weights),
    )


def norm_rope_cache(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    settings: NormSettings,
    blocks: int | torch.SymInt,
    block_size: int | torch.SymInt,
    fp8: str | None,
    norms: bool,
) -> Launch:
    """`blocks`, `block_size` and `fp8`, a key of `FP8_CACHES`, describe the caches."""
    launch = norm_rope(q, k, cos, sin, positions, q_weight, k_weight, settings)
    options = launch.options if norms else rotation_options(q.dtype, cos.dtype, settings)
    tokens = _expect_per_token("slots", slots, q, k)
    check.expect_like("v", v, k, k.shape)
    for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
        if scale is not None:
            if fp8 is None:
                raise ValueError(f"{name} must be None unless the cache is FP8")
            check.expect_device(name, check.expect_tensor(name, scale, torch.float32), q.device)
            if scale.numel() != 1:
                raise check.refuse_shape(name, scale, "one element")
    shape: tuple[Any, ...] = (blocks, block_size, *k.shape[1:])
    dtype = q.dtype if fp8 is None else FP8_CACHES[fp8]
    return launch._replace(
        form="rope.cache_fwd" if norms else "rope.plain_cache_fwd",
        options={**options, "cache": "same" if fp8 is None else "fp8"},
        outputs=[*launch.outputs, Output("k_cache", shape, dtype), Output("v_cache", shape, dtype)],
        rows=tokens,
    )


def _result(name: str, x: Tensor | None, by_token: bool) -> Output | None:
    if x is None or not by_token:
        return like(name, x)
    _, heads, tokens, width = x.shape
    return Output(name, x.shape, x.dtype, (tokens * heads * width, width, heads * width, 1))


def _check_heads(q: Tensor, k: Tensor | None) -> None:
    check.expect_rows("q", q, min_rank=2)
    if q.dim() > 4 or q.shape[-1] > MAX_WIDTH:
        raise check.refuse_shape("q", q, f"at most 4 dimensions, and {MAX_WIDTH} columns")
    if k is not None:
        check.expect_device("k", check.expect_tensor("k", k, q.dtype), q.device)
        differing = [i for i, (a, b) in enumerate(zip(q.shape, k.shape, strict=False)) if a != b]
        if k.dim() != q.dim() or len(differing) > 1 or q.dim() - 1 in differing:
            raise check.refuse_shape("k", k, f"q's shape, {list(q.shape)}, but for the heads")


def _check_angles(q: Tensor, cos: Tensor, sin: Tensor, per_column: bool) -> None:
    check.expect_device("cos", check.expect_tensor("cos", cos, q.dtype, torch.float32), q.device)
    if cos.dim() == 0 or cos.shape[-1] * (1 if per_column else 2) > q.shape[-1]:
        each = "column" if per_column else "pair"
        raise check.refuse_shape("cos", cos, f"at most one value a {each} of {q.shape[-1]} columns")
    if per_column and cos.shape[-1] % 2:
        raise check.refuse_shape("cos", cos, "an even number of columns, as pairs are rotated")
    if cos.dim() > q.dim():
        raise check.refuse_shape("cos", cos, f"at most q's {q.dim()} dimensions")
    check.expect_like("sin", sin, cos, cos.shape)


def _check_broadcast(q: Tensor, k: Tensor | None, cos: Tensor) -> int:
    """Returns how many tokens there are, for the routes. A batch that shares angles counts."""
    leading = (1,) * (q.dim() - cos.dim()) + tuple(cos.shape[:-1])
    for name, x in ("q", q), ("k", q if k is None else k):
        if any(own != 1 and own != size for own, size in zip(leading, x.shape, strict=False)):
            must = f"a shape that broadcasts against {name}'s, {list(x.shape)}"
            raise check.refuse_shape("cos", cos, must)
    return q.shape[0] * math.prod(leading[1:])


def _expect_per_token(name: str, indices: Tensor, q: Tensor, k: Tensor | None) -> int:
    check.expect_device(
        name, check.expect_tensor(name, indices, torch.int64, torch.int32), q.device
    )
    if q.dim() != 3:
        raise check.refuse_shape("q", q, f"shape [tokens, heads, D] with {name}")
    if k is not None and k.shape[0] != q.shape[0]:
        raise check.refuse_shape("k", k, f"q's {q.shape[0]} tokens")
    if indices.shape != q.shape[:1]:
        raise check.refuse_shape(name, indices, f"shape [{q.shape[0]}]")
    return q.shape[0]


def _workspace(q: Tensor, needs_weights: bool) -> Output | None:
    """A part of a weight's gradient for every CTA that stays resident, or task of the CPU."""
    parts = _CPU_PARTS
    if q.is_cuda:
        parts = _MAX_CTAS_PER_SM * torch.cuda.get_device_properties(q.device).multi_processor_count
    return Output("workspace", (parts, q.shape[-1]), torch.float32) if needs_weights else None
