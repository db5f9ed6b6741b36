"""The MLP with FP8 weights, as a checkpoint stores them. Backward multiplies in x's dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm import blocks, steps
from cake_jit.families.fp8_gemm.call import DTYPES, Weight, checked_tokens, checked_weight
from cake_jit.families.gated_mlp import fp8_gates, passes
from cake_jit.families.gated_mlp.call import Needs, Settings, Weights, check_shapes
from cake_jit.ops.arguments import FLOATS, any_requires_grad, expect_device, expect_tensor
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.views import as_matrix
from cake_jit.quantized import Quantized


def gated_mlp(
    x: Tensor | Quantized,
    pairs: Sequence[object],
    biases: Sequence[Any],
    settings: Settings,
    dtype: torch.dtype | None,
) -> Tensor:
    """`pairs` and `biases` are gate's, up's and down's."""
    tokens, biases, dtype = checked_tokens(x, biases, dtype)
    device = tokens.values.device
    gate = checked_weight("gate_weight", pairs[0], 2, device)
    up = (None, None) if pairs[1] is None else checked_weight("up_weight", pairs[1], 2, device)
    down = checked_weight("down_weight", pairs[2], 2, device)
    for name, bias in zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True):
        if bias is not None:
            expect_device(name, expect_tensor(name, bias, dtype), device)
    check_shapes(tokens.values, Weights(gate[0], up[0], down[0], *biases))
    keep = not settings.recompute and any_requires_grad(tokens.values, *biases)
    tensors = (tokens.values, gate[0], up[0], down[0], *biases, tokens.scales)
    result: Tensor = _FORWARD(*tensors, gate[1], up[1], down[1], settings, FLOATS[dtype], keep)[0]
    return result


def _forward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    x_scales: Tensor | None,
    gate_scales: Tensor,
    up_scales: Tensor | None,
    down_scales: Tensor,
    settings: Settings,
    dtype: str,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    out, projected = _forward_fake(x, gate_weight, up_weight, down_weight, dtype, keep)
    tokens, gate = blocks.token_matrix(x, x_scales), Weight(gate_weight, gate_scales)
    up = None if up_weight is None or up_scales is None else Weight(up_weight, up_scales)
    hidden = fp8_gates.gate_up(
        tokens, gate, up, (gate_bias, up_bias), settings, projected, out.dtype
    )
    steps.linear(hidden, Weight(down_weight, down_scales), down_bias, as_matrix(out))
    return out, projected


def _forward_fake(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    dtype, keep = DTYPES[rest[-2]], rest[-1]
    out = x.new_empty((*x.shape[:-1], down_weight.shape[0]), dtype=dtype)
    return out, fp8_gates.new_projected(x, gate_weight, up_weight is None, dtype) if keep else None


def _gradients(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    x_scales: Tensor | None,
    gate_scales: Tensor,
    up_scales: Tensor | None,
    down_scales: Tensor,
    settings: Settings,
    projected: Tensor | None,
    grad: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    pairs: list[Any] = [(gate_weight, gate_scales), (up_weight, up_scales)]
    gate, up, down = (
        codes if codes is None else blocks.dequantized(Weight(codes, scales), grad.dtype)
        for codes, scales in [*pairs, (down_weight, down_scales)]
    )
    if projected is None or x_scales is not None:
        x = blocks.dequantized_tokens(blocks.token_matrix(x, x_scales), grad.dtype).view(x.shape)
    weights = Weights(gate, up, down, gate_bias, up_bias, down_bias)  # type: ignore[arg-type]
    settings = settings._replace(precision="native")
    return passes.backward(x, weights, settings, projected, grad, Needs(*needs))


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    (*tensors, ctx.settings, _, keep), projected = args, results[1]
    if projected is not None:
        ctx.mark_non_differentiable(projected)
    ctx.save_for_backward(*tensors, projected if keep else None)


def _backward(ctx: Any, grad: Tensor, _: None) -> dict[str, Tensor]:
    *tensors, projected = ctx.saved_tensors
    needs = Needs(*ctx.needs_input_grad[: len(Needs._fields)])
    found = _GRADIENTS(*tensors, ctx.settings, projected, grad, needs)
    return dict(zip(needs.names(), found, strict=True))


_FORWARD = CompositeOp("fp8_gated_mlp", _forward, _forward_fake, save=_save, backward=_backward)
_GRADIENTS = CompositeOp("fp8_gated_mlp_backward", _gradients, passes.new_gradients)
