"""What the torch ops of `moe_experts` share.

A forward takes the tensors of `Needs`, any others, `ids`, the settings and `keep`. Its backward
takes those tensors, all of forward's results but the first, the gradient, the settings and `needs`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cake_jit.families.moe_experts import passes
from cake_jit.families.moe_experts.call import Needs
from cake_jit.ops.composite import CompositeOp

Function = Callable[..., Any]


def differentiable(
    name: str, forward: Function, fake: Function, gradients: Function
) -> CompositeOp:
    """Registers the ops `name` and `name_backward`, and returns the first."""
    backward_op = CompositeOp(f"{name}_backward", gradients, passes.new_gradients)

    def backward(ctx: Any, grad: Tensor, *unused: None) -> dict[str, Tensor]:
        needs = Needs(*ctx.needs_input_grad[: len(Needs._fields)])
        found = backward_op(*ctx.saved_tensors, grad, ctx.settings, needs)
        return dict(zip(needs.names(), found, strict=True))

    return CompositeOp(name, forward, fake, save=_save, backward=backward)


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    (*tensors, _, ctx.settings, _), kept = args, results[1:]
    ctx.mark_non_differentiable(*[each for each in kept if each is not None])
    ctx.save_for_backward(*tensors, *kept)
