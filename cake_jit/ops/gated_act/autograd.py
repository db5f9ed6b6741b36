"""The gradient of `gated_act`. Only the inputs are kept for it, and it leaves them alone."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.ops import library
from cake_jit.ops.derivatives import refuse_second_order
from cake_jit.ops.gated_act import eager, registered
from cake_jit.ops.gated_act.call import Inputs, Settings


def gradients(settings: Settings, inputs: Inputs, grad: Tensor) -> list[Tensor | None]:
    """Those of x, up and row_weights, for a forward call's settings and inputs."""
    refuse_second_order("gated_act")
    x, up, _, row_weights, counts, expert_ends, _ = inputs
    backward = Settings("gated_act_backward", *settings[1:])
    inputs = (x, up, grad, row_weights, counts, expert_ends, None)
    way = eager if library.is_direct(inputs) else registered
    found = iter(way.gradients(backward, inputs))
    return [None if each is None else next(found) for each in (x, up, row_weights)]


class GatedAct(torch.autograd.Function):
    """For eager calls, which it serves in a fraction of the op's host time."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, *inputs: Any) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*inputs)
        return eager.activate(settings, inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_up, of_weights = gradients(ctx.settings, ctx.saved_tensors, grad)
        return None, of_x, of_up, None, of_weights, None, None, None


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings, tensors = registered.FORWARD.unpack(inputs)
    ctx.save_for_backward(*tensors)


def _op_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    others = [None] * (len(registered.FORWARD.names) - 3)
    return *gradients(ctx.settings, ctx.saved_tensors, grad), *others


library.set_gradient(registered.FORWARD_OP, _op_backward, _keep_inputs)
