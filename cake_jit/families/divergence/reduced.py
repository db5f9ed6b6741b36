"""The sum or the mean of `divergence`, whose forward can already write the gradient."""

from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks

from cake_jit.families.cross_entropy.kernels import rescale
from cake_jit.families.divergence import from_logits
from cake_jit.families.divergence.call import Settings
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.ops.autograd import refuse_second_order, refuse_tangents
from cake_jit.ops.library import is_direct
from cake_jit.ops.views import as_matrix


def reduce(by_token: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return by_token
    if reduction == "sum":
        return by_token.sum()
    return by_token.mean() if mask is None else by_token.sum() / mask.sum()


def can_fuse(student: Tensor, teacher: Tensor, mask: Tensor | None) -> bool:
    # An FP16 gradient would underflow before a loss scale could reach it.
    if student.dtype == torch.float16 or not any_requires_grad(student):
        return False
    # The profiler must not change what is measured. Under hooks, as in checkpointing, the caller
    # wants nothing held.
    tensors = (student, teacher, mask)
    if not is_direct(tensors, hide_from_profiler=True) or _top_saved_tensors_default_hooks(True):
        return False
    refuse_tangents("divergence", tensors)
    return True


def _shares(student: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    """Each token's weight in the result."""
    tokens = student.shape[:-1]
    if reduction == "mean" and mask is not None:
        return mask.sum(dtype=torch.float32).reciprocal_().expand(tokens)
    share = 1 / max(tokens.numel(), 1) if reduction == "mean" else 1
    return student.new_full(tokens, share, dtype=torch.float32)


class Fused(torch.autograd.Function):
    """Backward scales that gradient in place, unless by 1. A second backward computes its own."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        mask: Tensor | None,
        settings: Settings,
        reduction: str,
    ) -> tuple[Tensor, Tensor]:
        shares = _shares(student, mask, reduction)
        inputs = (student, teacher, mask, shares, settings)
        by_token, entropy, summary, ctx.gradient = from_logits.FUSED.run(inputs, ())
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(entropy)
        ctx.save_for_backward(student, teacher, mask, summary, shares)
        return reduce(by_token, mask, reduction), entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        refuse_second_order("divergence")
        *inputs, shares = ctx.saved_tensors
        gradient, ctx.gradient = ctx.gradient, None
        if grad is None:
            gradient = None
        elif gradient is None:
            (gradient,) = from_logits.BACKWARD(*inputs, grad * shares, ctx.settings)
        else:
            rescale(as_matrix(gradient), grad, inputs[2])
        return gradient, None, None, None, None
