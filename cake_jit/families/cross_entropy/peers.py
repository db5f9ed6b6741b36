"""How other libraries compute the loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cake_jit.ops.benchmark import compiled, external
from cake_jit.ops.workload import Function

_LIGER = "liger_kernel.transformers.functional"
_liger_cute = external(
    "liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90"
    ":LigerFusedLinearCrossEntropySM90Function.apply"
)
_quack_linear = external("quack.linear_cross_entropy:chunked_linear_cross_entropy")


class _QuackInPlace(torch.autograd.Function):
    """QuACK's fastest: one kernel for the losses and their gradient, for which it has no autograd.

    The gradient is left unscaled, which spares QuACK a pass.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Any:
        forward = external("quack.cross_entropy:cross_entropy_fwd")
        losses, gradient = forward(logits.detach(), target, return_dx=True, inplace_backward=True)
        ctx.save_for_backward(gradient)
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.saved_tensors[0], None


def _quack_chunked(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    """It fails if a chunk has as many tokens as `hidden` is wide."""
    chunk_size = 2048 if hidden.shape[-1] == 4096 else 4096
    return _quack_linear(hidden, weight, target, chunk_size=chunk_size)


IN_PLACE: dict[str, Function] = {
    "QuACK": _QuackInPlace.apply,
    "Liger": lambda x, y: external(f"{_LIGER}:liger_cross_entropy")(x, y, in_place=True),
    "torch.compile": compiled(lambda x, y: functional.cross_entropy(x.float(), y), dynamic=True),
}
LINEAR: dict[str, Function] = {
    "eager": lambda x, weight, y: functional.cross_entropy(functional.linear(x, weight), y),
    "QuACK": _quack_chunked,
    "Liger": external(f"{_LIGER}:liger_fused_linear_cross_entropy"),
    "Liger CuTe": _liger_cute,
}
