"""A whole gated MLP, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.activation import Activation, as_activation
from cake_jit.families.fp8_gemm.call import Pair, expect_own_dtype, is_fp8
from cake_jit.families.gated_mlp import frozen, passes
from cake_jit.families.gated_mlp.call import Needs, Settings, Weights, check, check_precision
from cake_jit.ops.arguments import any_requires_grad, autocast, expect_flags
from cake_jit.ops.composite import CompositeOp
from cake_jit.quantized import Quantized


def gated_mlp(
    x: Tensor | Quantized,
    gate_weight: Tensor | Pair,
    up_weight: Tensor | Pair | None,
    down_weight: Tensor | Pair,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | str = "silu",
    match_eager: bool = False,
    precision: str = "native",
    recompute: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """down(f(gate(x)) * up(x)), where each projection is `F.linear`.

    If the weights are pairs of FP8 codes and scales, each is `fp8_linear` instead, and `x` may be a
    `Quantized`.

    Args:
        x: BF16, FP16 or FP32 `[..., hidden]`. Under autocast, every tensor is cast first.
        gate_weight: `[intermediate, hidden]`, or with up's rows below its own.
        up_weight: `[intermediate, hidden]`, or None if `gate_weight` holds both.
        down_weight: `[out, intermediate]`.
        gate_bias: One value for each row of `gate_weight`.
        up_bias: Likewise for `up_weight`.
        down_bias: Likewise for `down_weight`.
        activation: An `Activation`, or the name of its kind.
        match_eager: Round inside the activation wherever eager PyTorch would.
        precision: `"native"`, or `"fp8"` for every GEMM, forward and backward.
        recompute: Keep only the inputs for backward, which then projects again, in chunks.
        dtype: The result's, if `x` is a `Quantized`, as in `fp8_linear`.
    """
    check_precision(precision)
    expect_flags(match_eager=match_eager, recompute=recompute)
    settings = Settings(as_activation(activation), bool(match_eager), precision, bool(recompute))
    weights, biases = (gate_weight, up_weight, down_weight), (gate_bias, up_bias, down_bias)
    if is_fp8(gate_weight) or is_fp8(down_weight):
        return frozen.gated_mlp(x, weights, biases, settings, dtype)
    values, *tensors = autocast((x, *weights, *biases))
    check(values, Weights(*tensors))
    if dtype is not None:
        expect_own_dtype(dtype, values)
    keep = not settings.recompute and any_requires_grad(values, *tensors)
    result: Tensor = _FORWARD(values, *tensors, settings, keep)[0]
    return result


def _forward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    settings: Settings,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    weights = Weights(gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias)
    return passes.forward(x, weights, settings, keep)


def _forward_fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    *tensors, settings, keep = rest
    weights = Weights(*tensors)
    out = x.new_empty(*x.shape[:-1], weights.down_weight.shape[0])
    return out, passes.new_projected(x, weights, settings) if keep else None


def _gradients(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    settings: Settings,
    projected: Tensor | None,
    grad: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    weights = Weights(gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias)
    return passes.backward(x, weights, settings, projected, grad, Needs(*needs))


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    (*tensors, ctx.settings, keep), projected = args, results[1]
    if projected is not None:
        ctx.mark_non_differentiable(projected)
    ctx.save_for_backward(*tensors, projected if keep else None)


def _backward(ctx: Any, grad: Tensor, _: None) -> dict[str, Tensor]:
    *tensors, projected = ctx.saved_tensors
    needs = Needs(*ctx.needs_input_grad[: len(tensors)])
    found = _GRADIENTS(*tensors, ctx.settings, projected, grad, needs)
    return dict(zip(needs.names(), found, strict=True))


_FORWARD = CompositeOp("gated_mlp", _forward, _forward_fake, save=_save, backward=_backward)
_GRADIENTS = CompositeOp("gated_mlp_backward", _gradients, passes.new_gradients)
