"""How other libraries rotate. Each takes the tensors of a benchmark, in order."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.rope.reference import partners, per_column
from cake_jit.ops.benchmark import compiled, external
from cake_jit.ops.workload import Function

_liger_rope = external("liger_kernel.ops.rope:LigerRopeFunction.apply")
_liger_norm = external("liger_kernel.ops.rms_norm:LigerRMSNormFunction.apply")


def _eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    cos, sin = per_column(cos, False), per_column(sin, False)
    return [x * cos + partners(x, False) * sin for x in (q, k)]


def _eager_with_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *angles: Tensor
) -> Any:
    q, k = (torch.rms_norm(x, w.shape, w, 1e-6) for x, w in ((q, q_weight), (k, k_weight)))
    return _eager(q, k, *angles)


def _liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """It works in place on `[batch, heads, tokens, D]`, and reads the first half of the angles."""
    rotated = _liger_rope(q[None].transpose(1, 2), k[None].transpose(1, 2), *_doubled(cos, sin))
    return [each.transpose(1, 2).squeeze(0) for each in rotated]


@functools.lru_cache(4)
def _doubled(*angles: Tensor) -> list[Tensor]:
    return [per_column(each, False).transpose(0, 1) for each in angles]


def _liger_with_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *angles: Tensor
) -> Any:
    return _liger(_liger_norm(q, q_weight, 1e-6), _liger_norm(k, k_weight, 1e-6), *angles)


def vllm(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v: Tensor,
    slots: Tensor,
    *unused: object,
) -> None:
    """Its two kernels, on a fused QKV tensor in place. It takes the inputs of `rope.cache_fwd`."""
    qkv, table, k_cache, v_cache, one = _as_vllm_keeps_them(q, k, v, cos, sin)
    (_, heads, width), kv_heads = q.shape, k.shape[1]
    sizes = heads, kv_heads, kv_heads, width
    torch.ops._C.fused_qk_norm_rope(
        qkv.flatten(1), *sizes, 1e-6, q_weight, k_weight, table, True, positions, -1
    )
    _, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", one, one)


@functools.lru_cache(1)
def _as_vllm_keeps_them(q: Tensor, k: Tensor, v: Tensor, *angles: Tensor) -> tuple[Tensor, ...]:
    importlib.import_module("vllm._C_stable_libtorch")
    k_cache, v_cache = k.new_empty(2, len(k) // 16 + 1, 16, *k.shape[1:])
    one = k.new_ones((), dtype=torch.float32)
    return torch.cat([q, k, v], 1), torch.cat(angles, -1), k_cache, v_cache, one


ROPE: dict[str, Function] = {"Liger": _liger, "torch.compile": compiled(_eager)}
NORM_ROPE: dict[str, Function] = {
    "Liger": _liger_with_norm,
    "torch.compile": compiled(_eager_with_norm),
}
