"""A norm whose input also goes on as a residual. Its backward adds the two gradients itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cake_jit.families.rms_norm import layer_norm, op
from cake_jit.ops.autograd import refuse_second_order


def fork(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Any
) -> tuple[Tensor, Tensor]:
    """The norm of `x`, and `x` again. The settings' type says which norm."""
    if is_dynamo_compiling():
        # Under `dynamic=True` a float becomes a symbol at its first use. Inside a Function, that
        # symbol would belong to a subgraph, and the next norm could not use it.
        settings = type(settings)(*[float(v) if isinstance(v, float) else v for v in settings])
    apply: Callable[..., tuple[Tensor, Tensor]] = Fork.apply
    return apply(x, weight, bias, settings)


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        settings: op.Settings | layer_norm.Settings,
    ) -> tuple[Tensor, Tensor]:
        ctx.settings, ctx.has_bias = settings, bias is not None
        ctx.save_for_backward(x, weight)
        norm = op.NORM if isinstance(settings, op.Settings) else layer_norm.NORM
        return norm(x, None, weight, bias, settings)[0], x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual_grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("rms_norm" if isinstance(ctx.settings, op.Settings) else "layer_norm")
        x, weight = ctx.saved_tensors
        args = (x, residual_grad, weight, grad, ctx.settings)
        needs_vectors = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
        if isinstance(ctx.settings, op.Settings):
            return *op.BACKWARD(*args, needs_vectors), None, None
        return *layer_norm.BACKWARD(*args, ctx.has_bias, needs_vectors), None
