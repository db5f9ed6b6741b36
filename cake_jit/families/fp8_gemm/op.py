"""A linear layer with block-scaled FP8 weights. See docs/fp8.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm import steps
from cake_jit.families.fp8_gemm.blocks import dequantized, token_matrix
from cake_jit.families.fp8_gemm.call import DTYPES, Pair, Weight, checked_tokens, checked_weight
from cake_jit.ops.arguments import (
    FLOATS,
    expect_device,
    expect_tensor,
    refuse_shape,
    without_autocast,
)
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.views import as_matrix
from cake_jit.quantized import Quantized


def fp8_linear(
    x: Tensor | Quantized,
    weight: Pair,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear` on FP8 blocks, with FP32 sums. A plain `x` and `bias` have gradients.

    Args:
        x: BF16, FP16 or FP32 `[..., in]`, which is quantized as `"fp8_block"`, or a `Quantized` in
            that format. Under autocast, it and `bias` are cast first.
        weight: float8_e4m3fn codes `[out, in]`, and a float32 scale for each block of 128 x 128.
        bias: `[out]`, in the result's dtype.
        dtype: The result's, if `x` is a `Quantized`. By default BF16, or autocast's.
    """
    tokens, (bias,), dtype = checked_tokens(x, (bias,), dtype)
    device, depth = tokens.values.device, tokens.values.shape[-1]
    codes, scales = checked_weight("weight", weight, 2, device)
    if codes.shape[1] != depth:
        raise refuse_shape("weight", codes, f"shape [out, {depth}], to go with x")
    if bias is not None:
        expect_device("bias", expect_tensor("bias", bias, dtype), device)
        if bias.shape != codes.shape[:1]:
            raise refuse_shape("bias", bias, f"shape [{codes.shape[0]}], to go with weight")
    result: Tensor = _FORWARD(*tokens, codes, scales, bias, FLOATS[dtype])[0]
    return result


def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: str,
) -> list[Tensor]:
    results = _forward_fake(x, x_scales, weight, scales, bias, dtype)
    steps.linear(token_matrix(x, x_scales), Weight(weight, scales), bias, as_matrix(results[0]))
    return results


def _forward_fake(x: Tensor, _: Tensor | None, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=DTYPES[rest[-1]])]


def _x_grad(grad: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """An op, so that a compiler does not keep the dequantized weight from forward."""
    result = _x_grad_fake(grad, weight, scales)
    with without_autocast(grad):
        values = dequantized(Weight(weight, scales), grad.dtype)
        torch.mm(as_matrix(grad), values, out=as_matrix(result))
    return result


def _x_grad_fake(grad: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.shape[1]))


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    ctx.save_for_backward(*args[2:4])


def _backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    needs_x, _, _, _, needs_bias = ctx.needs_input_grad[:5]
    found = {"x": _X_GRAD(grad, *ctx.saved_tensors)} if needs_x else {}
    if needs_bias:
        found["bias"] = as_matrix(grad).sum(0)
    return found


_FORWARD = CompositeOp("fp8_linear", _forward, _forward_fake, save=_save, backward=_backward)
_X_GRAD = CompositeOp("fp8_linear_backward", _x_grad, _x_grad_fake)
