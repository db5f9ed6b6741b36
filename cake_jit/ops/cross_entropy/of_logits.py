"""`cross_entropy`'s forward and backward: an autograd function for eager calls, and ops."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch._C._autograd import _top_saved_tensors_default_hooks

from cake_jit.ops import library
from cake_jit.ops.arguments import as_matrix, as_rows
from cake_jit.ops.cross_entropy.call import SCHEMA, Settings
from cake_jit.ops.cross_entropy.kernels import Finished, Kernels, new_finished
from cake_jit.ops.derivatives import refuse_second_order


def forward(logits: Tensor, target: Tensor, settings: Settings, fuse: bool = False) -> Finished:
    """With `fuse`, it leaves in `logits` their gradient for an upstream one of 1."""
    matrix, kernels = as_matrix(as_rows(logits)), _kernels(settings, target)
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


def backward(
    logits: Tensor,
    target: Tensor,
    softmax: Tensor,
    totals: Tensor,
    grad: Tensor,
    settings: Settings,
    out: Tensor | None = None,
) -> Tensor:
    out = logits.new_empty(logits.shape) if out is None else out
    matrices = as_matrix(as_rows(logits)), as_matrix(out)
    _kernels(settings, target).grad(matrices[0], softmax, totals, upstream(grad), matrices[1])
    return out


def upstream(grad: Tensor) -> Tensor:
    """As the kernels take it: one value for all rows, or one for each."""
    return (grad.flatten() if grad.dim() else grad).resolve_neg().contiguous()


def _kernels(settings: Settings, target: Tensor) -> Kernels:
    return Kernels(settings, target.contiguous().view(-1))


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, settings: Settings, inplace: bool
    ) -> Tensor:
        ctx.settings, ctx.inplace = settings, inplace and _is_writable(logits)
        # FP16 gradients would underflow before a loss scale could reach them.
        ctx.fused = ctx.inplace and settings.group is None and logits.dtype != torch.float16
        loss, softmax, totals = forward(logits, target, settings, ctx.fused)
        if ctx.fused:
            _increment_version((logits,))  # so that whoever else kept them notices
        ctx.save_for_backward(logits, target, softmax, totals)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("cross_entropy")
        if not ctx.inplace:
            return _gradient(ctx, grad), None, None, None
        logits, target, softmax, totals = ctx.saved_tensors
        out = logits.detach()
        if ctx.fused:
            _kernels(ctx.settings, target).rescale(as_matrix(out), upstream(grad))
        else:
            backward(logits, target, softmax, totals, grad, ctx.settings, out)
        _increment_version((logits,))  # so that a second backward is refused
        return out, None, None, None


def _is_writable(logits: Tensor) -> bool:
    # Under such hooks, as in checkpointing, autograd would not notice that they were overwritten.
    if _top_saved_tensors_default_hooks(True) or as_rows(logits) is not logits:
        return False
    matrix = as_matrix(logits)
    return len(matrix) < 2 or matrix.stride(0) >= matrix.shape[1]


FORWARD_OP = library.define(
    f"cross_entropy(Tensor logits, Tensor target, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda logits, target, *settings: tuple(forward(logits, target, Settings(*settings))),
    lambda logits, target, *settings: tuple(new_finished(target, Settings(*settings).reduction)),
    has_gradient=True,
)
_BACKWARD_OP = library.define(
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor softmax, Tensor totals, "
    f"Tensor grad, {SCHEMA}) -> Tensor",
    lambda logits, target, softmax, totals, grad, *settings: backward(
        logits, target, softmax, totals, grad, Settings(*settings)
    ),
    lambda logits, *_: logits.new_empty(logits.shape),
)


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    logits, target, softmax, totals = ctx.saved_tensors
    if library.is_direct((logits, target, grad)):
        return backward(logits, target, softmax, totals, grad, ctx.settings)
    result: Tensor = _BACKWARD_OP(logits, target, softmax, totals, grad, *ctx.settings)
    return result


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = Settings(*inputs[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *output[1:])


def _op_backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    refuse_second_order("cross_entropy")
    return _gradient(ctx, grad), None, *[None] * len(Settings._fields)


library.set_gradient(FORWARD_OP, _op_backward, _keep)
