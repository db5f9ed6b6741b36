"""`cross_entropy`'s forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch._C._autograd import _top_saved_tensors_default_hooks

from cake_jit.families.cross_entropy.call import Settings
from cake_jit.families.cross_entropy.kernels import Finished, Kernels, new_finished, upstream
from cake_jit.families.cross_entropy.weighted_op import WeightedOp
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.ops.autograd import refuse_second_order, refuse_tangents
from cake_jit.ops.library import is_direct
from cake_jit.ops.views import as_matrix, as_rows


def _loss(
    logits: Tensor, target: Tensor, settings: Settings, class_weights: Tensor | None
) -> Finished:
    return _forward(logits, target, settings, class_weights, fuse=False)


def _forward(
    logits: Tensor, target: Tensor, settings: Settings, class_weights: Tensor | None, fuse: bool
) -> Finished:
    """With `fuse`, it leaves in `logits` their gradient for an upstream one of 1."""
    matrix, kernels = as_matrix(as_rows(logits)), Kernels(settings, target, class_weights)
    stats, finished = kernels.new_stats(), new_finished(target, settings.reduction)
    if target.is_cpu and settings.group is None:
        kernels.check_targets(matrix.shape[1])
    if fuse:
        totals = finished.totals if settings.reduction == "mean" else None
        if totals is not None:
            kernels.count(totals)
        kernels.fused(matrix, totals, None, stats)
    else:
        kernels.stats(matrix, stats)
    kernels.finish(stats, matrix.shape[1], finished)
    return finished


def _gradient(
    logits: Tensor,
    target: Tensor,
    softmax: Tensor,
    totals: Tensor,
    grad: Tensor,
    settings: Settings,
    class_weights: Tensor | None,
) -> Tensor:
    out, matrix = logits.new_empty(logits.shape), as_matrix(as_rows(logits))
    kernels = Kernels(settings, target, class_weights)
    kernels.grad(matrix, softmax, totals, upstream(grad), as_matrix(out))
    return out


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Tensor]) -> None:
    logits, target, ctx.settings, class_weights = args
    ctx.mark_non_differentiable(*results[1:])
    ctx.save_for_backward(logits, target, *results[1:], class_weights)


def _backward(ctx: Any, grad: Tensor, *_: None) -> dict[str, Tensor]:
    *tensors, class_weights = ctx.saved_tensors
    return {"logits": _GRADIENT(*tensors, grad, ctx.settings, class_weights)}


LOSS = WeightedOp(
    "cross_entropy",
    _loss,
    lambda logits, target, settings, _: new_finished(target, settings.reduction),
    save=_save,
    backward=_backward,
)
_GRADIENT = WeightedOp(
    "cross_entropy_backward", _gradient, lambda logits, *_: logits.new_empty(logits.shape)
)


def can_overwrite(logits: Tensor, target: Tensor, class_weights: Tensor | None) -> bool:
    # The profiler must not change what is measured, so it does not turn `inplace` off.
    tensors = (logits, target, class_weights)
    if not (is_direct(tensors, hide_from_profiler=True) and any_requires_grad(logits)):
        return False
    refuse_tangents("cross_entropy", tensors)
    # Under such hooks, as in checkpointing, autograd would not notice that they were overwritten.
    if _top_saved_tensors_default_hooks(True) or as_rows(logits) is not logits:
        return False
    matrix = as_matrix(logits)
    return len(matrix) < 2 or matrix.stride(0) >= matrix.shape[1]


class InPlace(torch.autograd.Function):
    """The gradient replaces the logits. No torch op may do that to a tensor that has a gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, settings: Settings, class_weights: Tensor | None
    ) -> Tensor:
        # FP16 gradients would underflow before a loss scale could reach them.
        ctx.settings, ctx.fused = settings, settings.group is None and logits.dtype != torch.float16
        loss, softmax, totals = _forward(logits, target, settings, class_weights, ctx.fused)
        if ctx.fused:
            _increment_version((logits,))  # so that whoever else kept them notices
        ctx.save_for_backward(logits, target, softmax, totals, class_weights)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order("cross_entropy")
        logits, target, softmax, totals, class_weights = ctx.saved_tensors
        out, kernels = logits.detach(), Kernels(ctx.settings, target, class_weights)
        if ctx.fused:
            kernels.rescale(as_matrix(out), upstream(grad))
        else:
            kernels.grad(as_matrix(out), softmax, totals, upstream(grad), as_matrix(out))
        _increment_version((logits,))  # so that a second backward is refused
        return out, None, None, None
