"""The sum or the mean of `divergence`, whose forward can already write the gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph

from cake_jit.families.cross_entropy.kernels import rescale
from cake_jit.families.divergence import from_logits
from cake_jit.families.divergence.call import Settings
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.library import is_direct
from cake_jit.ops.views import as_matrix


def reduce(by_token: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return by_token
    if reduction == "sum":
        return by_token.sum()
    return by_token.mean() if mask is None else by_token.sum() / mask.sum()


def _forward(
    student: Tensor, teacher: Tensor, mask: Tensor | None, reduction: str, settings: Settings
) -> list[Tensor]:
    """The result, each token's entropy, and the result's gradient."""
    tokens = student.shape[:-1]
    if reduction == "mean" and mask is not None:
        shares = mask.sum(dtype=torch.float32).reciprocal_().expand(tokens)
    else:
        share = 1 / max(tokens.numel(), 1) if reduction == "mean" else 1
        shares = student.new_full(tokens, share, dtype=torch.float32)
    inputs = (student, teacher, mask, shares, settings)
    by_token, entropy, _, gradient = from_logits.FUSED.run(inputs, ())
    return [reduce(by_token, mask, reduction), entropy, gradient]


def _forward_fake(student: Tensor, *_: Any) -> list[Tensor]:
    results = [student.new_empty(each, dtype=torch.float32) for each in ((), student.shape[:-1])]
    return [*results, student.new_empty(student.shape)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, entropy, gradient = output
    ctx.mark_non_differentiable(entropy, gradient)
    ctx.save_for_backward(gradient, inputs[2])


def _backward(ctx: Any, grad: Tensor, *_: None) -> dict[str, Tensor]:
    gradient, mask = ctx.saved_tensors
    # The profiler must not change what is measured.
    if not is_direct((gradient, grad), hide_from_profiler=True):
        factor = grad if mask is None else grad.where(mask, 0)[..., None]
        return {"student": (gradient.float() * factor).to(gradient.dtype)}
    gradient = gradient.clone() if _get_current_graph_task_keep_graph() else gradient.detach()
    rescale(as_matrix(gradient), grad, mask)
    return {"student": gradient}


WITH_GRADIENT = CompositeOp(
    "_reduced_divergence", _forward, _forward_fake, save=_save, backward=_backward
)
