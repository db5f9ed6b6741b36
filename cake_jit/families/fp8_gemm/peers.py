"""How other libraries multiply by block-FP8 weights, with SiLU and BF16 results.

Each takes the positional arguments of our op. Merged weights and rearranged scales are cached by
tensor, so only a first call pays for them.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.gated_act.op import gated_act_quantize, quantize
from cake_jit.formats import ceil_div
from cake_jit.ops.benchmark import external
from cake_jit.quantized import Quantized

Pair = tuple[Tensor, Tensor]  # codes and scales

_BLOCK = 128
_TMA_ROWS = 4  # a column of float32 scales starts at a multiple of 16 bytes
_FOR_DEEP_GEMM: dict[str, Any] = {"format": "fp8_block", "scale_layout": "column_major_aligned"}

_vllm_gemm = external("vllm._custom_ops:cutlass_scaled_mm")
_vllm_quantize = external(
    "vllm.model_executor.layers.quantization.utils.fp8_utils:per_token_group_quant_fp8"
)


def deep_gemm_linear(x: Quantized, weight: Pair) -> Tensor:
    scales = _column_major(x.row_scales, _TMA_ROWS)[: len(x.row_output)]
    return _deep_gemm_nt((x.row_output, scales), weight)


def cublas_linear(x: Quantized, weight: Pair) -> Tensor:
    """cuBLAS needs its tokens in fours, and the weight's scales too along a row."""
    codes, scales = weight
    if scales.shape[1] % _TMA_ROWS:
        raise ValueError(f"cuBLAS needs a depth that is a multiple of {_TMA_ROWS * _BLOCK}")
    padded, x_scales = _padded(x.row_output, _TMA_ROWS), _column_major(x.row_scales, _TMA_ROWS)
    result = torch._scaled_mm(padded, codes.T, x_scales, scales.T, out_dtype=torch.bfloat16)
    return result[: len(x.row_output)]


def vllm_linear(x: Quantized, weight: Pair) -> Tensor:
    """Its CUTLASS kernel."""
    (codes, scales), x_scales = weight, _column_major(x.row_scales, 1)
    result: Tensor = _vllm_gemm(x.row_output, codes.T, x_scales, scales.T, torch.bfloat16)
    return result


def deep_gemm_mlp(x: Tensor, gate: Pair, up: Pair | None, down: Pair) -> Tensor:
    """Its two GEMMs, each after one of our quantizers."""
    tokens = quantize(x, **_FOR_DEEP_GEMM)
    gate_up = gate if up is None else _merged(*gate, *up)
    projected = _deep_gemm_nt((tokens.row_output, tokens.row_scales), gate_up)
    hidden = gated_act_quantize(projected, **_FOR_DEEP_GEMM)
    return _deep_gemm_nt((hidden.row_output, hidden.row_scales), down)


def vllm_experts(x: Tensor, gate_up: Pair, down: Pair, ids: Tensor, weights: Tensor) -> Tensor:
    """The launches of `TritonExperts`, its choice on Hopper, with the tiles that it would pick.

    That class needs an engine, and `fused_experts` takes two kernels to activate and quantize.
    """
    moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    (tokens, top_k), experts, block = ids.shape, len(down[0]), [_BLOCK, _BLOCK]
    shapes = gate_up[0].shape, down[0].shape
    tiles = moe.try_get_optimal_moe_config(*shapes, top_k, "fp8_w8a8", tokens, block)
    order = moe._prepare_expert_assignment(ids, tiles, tokens, top_k, experts, None)

    def gemm(a: Pair, b: Pair, is_down: bool) -> Tensor:
        out = x.new_empty(tokens, top_k, b[0].shape[1])
        operands = a[0], b[0], out, a[1], b[1], weights if is_down else None, *order
        how = is_down, 1 if is_down else top_k, tiles, moe.tl.bfloat16, True, *[False] * 4
        moe.invoke_fused_moe_triton_kernel(*operands, *how, block_shape=block)
        return out

    projected = gemm(_vllm_quantize(x, _BLOCK, use_ue8m0=False), gate_up, False).flatten(0, 1)
    hidden = moe.ops.silu_and_mul_per_block_quant(projected, _BLOCK, torch.float8_e4m3fn)
    moe.ops.moe_sum(gemm(hidden, down, True), result := torch.empty_like(x))
    return result


def _deep_gemm_nt(x: Pair, weight: Pair) -> Tensor:
    out = x[0].new_empty(len(x[0]), len(weight[0]), dtype=torch.bfloat16)
    _deep_gemm().fp8_gemm_nt(tuple(x), tuple(weight), out, compiled_dims="nk")
    return out


@functools.cache
def _deep_gemm() -> Any:
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm.set_pdl(True)  # so that its kernels start early, as ours do
    return deep_gemm


@functools.lru_cache(1)
def _merged(gate: Tensor, gate_scales: Tensor, up: Tensor, up_scales: Tensor) -> Pair:
    return torch.cat([gate, up]), torch.cat([gate_scales, up_scales])


@functools.lru_cache(4)
def _column_major(scales: Tensor, multiple: int) -> Tensor:
    padded = _padded(scales, multiple)
    return padded.new_empty(padded.shape[::-1]).T.copy_(padded)


@functools.lru_cache(4)
def _padded(matrix: Tensor, multiple: int) -> Tensor:
    """With rows of zeros, up to a multiple."""
    padded = matrix.new_zeros(ceil_div(len(matrix), multiple) * multiple, matrix.shape[1])
    padded[: len(matrix)] = matrix
    return padded
