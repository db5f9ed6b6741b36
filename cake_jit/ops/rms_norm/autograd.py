"""The norms' gradients. Only the weight and what was normalized are kept for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.ops import library
from cake_jit.ops.derivatives import refuse_second_order
from cake_jit.ops.rms_norm import eager, registered
from cake_jit.ops.rms_norm.call import Inputs, Settings


def _keep(ctx: Any, settings: Settings, inputs: Inputs, total: Tensor | None) -> None:
    ctx.settings, ctx.adds = settings, total is not None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0] if total is None else total, inputs[2])


def _gradients(
    ctx: Any, grad: Tensor | None, of_sum: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """Those of x, the residual and the weight."""
    refuse_second_order("rms_norm")
    of_x, of_weight = of_sum, None
    if grad is not None:
        x, weight = ctx.saved_tensors
        way = eager if library.is_direct((x, of_sum, weight, grad)) else registered
        needs_weight = weight is not None and ctx.needs_input_grad[2]
        of_x, of_weight = way.backward(ctx.settings, (x, of_sum, weight, None), grad, needs_weight)
    return of_x, of_x if ctx.adds else None, of_weight


class RmsNorm(torch.autograd.Function):
    """For eager calls, which it serves in a fraction of the op's host time."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        results = eager.forward(settings, (x, residual, weight, None))
        _keep(ctx, settings, (x, residual, weight, None), results[1])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *grads), None


def _keep_for_op(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    _keep(ctx, *registered.unpack(inputs), output[1] if len(output) > 1 else None)


def _op_backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, *grads), *[None] * (registered.ARGUMENTS - 3)


library.set_gradient(registered.FORWARD_OP, _op_backward, _keep_for_op)
