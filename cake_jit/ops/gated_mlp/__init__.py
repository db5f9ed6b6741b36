"""A whole gated MLP, forward and backward."""

from typing import Any

from torch import Tensor

from cake_jit.activation import Activation, as_activation
from cake_jit.ops.arguments import any_requires_grad, autocast, expect_flags
from cake_jit.ops.derivatives import refuse_tangents
from cake_jit.ops.gated_mlp import autograd, passes
from cake_jit.ops.gated_mlp.call import Settings, Weights, check, check_precision
from cake_jit.ops.library import is_direct


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | str = "silu",
    match_eager: bool = False,
    precision: str = "native",
    recompute: bool = False,
) -> Tensor:
    """down(f(gate(x)) * up(x)), where each projection is `F.linear`.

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
        precision: `"native"`, or `"fp8"` for every product, forward and backward.
        recompute: Keep only the inputs for backward, which then projects again, in chunks.
    """
    check_precision(precision)
    expect_flags(match_eager=match_eager, recompute=recompute)
    settings = Settings(as_activation(activation), bool(match_eager), precision, bool(recompute))
    tensors: Any = (x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias)
    tensors = autocast(tensors)
    x, weights = tensors[0], Weights(*tensors[1:])
    check(x, weights)
    refuse_tangents("gated_mlp", *tensors)
    training = any_requires_grad(*tensors)
    result: Tensor
    if not is_direct(tensors):
        keep = training and not settings.recompute
        result = autograd.FORWARD_OP(*autograd.pack(x, weights, settings), keep)[0]
    elif training:
        result = autograd.GatedMlp.apply(*tensors, settings)  # type: ignore[no-untyped-call]
    else:
        result = passes.forward(x, weights, settings, keep=False)[0]
    return result
