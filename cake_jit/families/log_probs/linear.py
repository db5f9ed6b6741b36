"""`linear_log_probs`'s forward and backward, a slice of the classes at a time.

In forward each slice gives one partial for every token. Backward makes each slice's logits again,
unless they were kept. One GEMM then sums over all the tokens for that slice of the weight's
gradient, which so needs no FP32 copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.head_gemm.head import Block, Head
from cake_jit.families.log_probs import slices
from cake_jit.families.log_probs.call import Settings, mark_constants, new_results, stats_in
from cake_jit.families.log_probs.kernels import Kernels, Upstream
from cake_jit.ops.arguments import any_requires_grad, is_certain, without_autocast
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.gemm import padded
from cake_jit.ops.views import as_matrix, rows_of
from cake_jit.ops.vocabulary import group_named

_INPUTS = ("hidden", "weight", "bias")


def keeps_logits(hidden: Tensor, weight: Tensor) -> bool:
    """If they take no more than the FP32 sum that a loss by chunks of tokens holds instead."""
    fits = rows_of(hidden) * weight.element_size() <= 4 * hidden.shape[-1]
    return any_requires_grad(weight) and is_certain(fits)


def _new_results(target: Tensor, weight: Tensor, keeps: bool, settings: Settings) -> list[Tensor]:
    """`new_results`, and then any logits that are kept."""
    kept = [weight.new_empty(target.numel(), padded(weight.shape[0]))] if keeps else []
    return [*new_results(target, settings), *kept]


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    keeps: bool,
    settings: Settings,
) -> list[Tensor]:
    head = Head(hidden.to(weight.dtype), weight, bias, target, settings.ignore_index)
    results = _new_results(target, weight, keeps, settings)
    partials = None if keeps else slices.partials_from_epilogue(head, settings)
    if partials is None:
        with without_autocast(hidden):
            partials = slices.partials_from_logits(head, settings, results[-1] if keeps else None)
    head.to_tokens(partials.transpose(0, 1))
    Kernels(settings, target).finish(partials, len(weight), results)
    return results


class _Gradients:
    """Those of hidden, weight and bias that `needs` asks for, from each slice's of the logits.

    `unscale` multiplies each before it is rounded.
    """

    def __init__(self, head: Head, needs: Sequence[bool], unscale: Tensor | None) -> None:
        self._head, self._unscale = head, unscale
        hidden, weight = head.hidden, head.weight
        self.hidden_sum = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needs[0] else None
        self.weight_grad = weight.new_empty(weight.shape) if needs[1] else None
        self.bias_grad = weight.new_empty(len(weight)) if needs[2] else None

    def add(self, classes: slice, logits_grad: Tensor) -> None:
        if self.hidden_sum is not None:
            self._head.add_hidden_grad(Block(classes=classes), logits_grad, self.hidden_sum)
        if self.weight_grad is not None:
            self._write_weight_grad(classes, logits_grad, self.weight_grad[classes])
        if self.bias_grad is not None:
            self.bias_grad[classes] = self.unscaled(logits_grad.sum(0, dtype=torch.float32))

    def unscaled(self, total: Tensor) -> Tensor:
        return total if self._unscale is None else total.mul_(self._unscale)

    def _write_weight_grad(self, classes: slice, logits_grad: Tensor, out: Tensor) -> None:
        if self._head.skips_ignored:
            factor = self.unscaled(out.new_ones((), dtype=torch.float32))
            self._head.write_weight_grad(logits_grad, factor, out)
        elif self._unscale is None:
            torch.mm(logits_grad.t(), self._head.hidden, out=out)
        else:
            total = torch.empty_like(out, dtype=torch.float32)
            self._head.add_weight_grad(Block(classes=classes), logits_grad, total)
            out.copy_(self.unscaled(total))


def _scaled_for_fp16(
    upstream: Upstream, counted: Tensor, settings: Settings
) -> tuple[Upstream, Tensor]:
    """Lifts the logits' gradient out of FP16's subnormals, and gives the factor that undoes that.

    The entropy's slope is below log(classes), so the largest value stays below 2^15.
    """
    given = torch.stack([each for each in upstream if each is not None]).where(counted, 0)
    largest = given.abs().nan_to_num_(0, 0).amax() * (settings.logit_scale / settings.temperature)
    unscale = (largest / 1024).clamp_(min=1e-30)
    return upstream.map(lambda each: each / unscale), unscale


def _gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    softmax: Tensor,
    kept: Tensor | None,
    log_probs_grad: Tensor | None,
    entropy_grad: Tensor | None,
    needs: list[bool],
    settings: Settings,
) -> list[Tensor]:
    if not target.numel():
        return [each.zero_() for each in _new_gradients(hidden, weight, bias, needs)]
    counted = target.reshape(-1) != settings.ignore_index
    upstream, unscale = Upstream.of(log_probs_grad, entropy_grad), None
    if weight.dtype == torch.float16:
        upstream, unscale = _scaled_for_fp16(upstream, counted, settings)

    # An ignored token may hold NaN, which its gradient of zero would carry into the weight's.
    cleared = as_matrix(hidden).where(counted[:, None], 0).to(weight.dtype)
    head = Head(cleared, weight, bias, target, settings.ignore_index)
    del cleared  # the head may have its own copy
    softmax, upstream = head.by_row(softmax), upstream.map(head.by_row)
    kernels, gradients = Kernels(settings, head.target), _Gradients(head, needs, unscale)
    with without_autocast(hidden):
        for classes, buffer in slices.buffered(head):
            if kept is None:
                head.logits(Block(classes=classes), buffer)
            logits = buffer if kept is None else kept[:, classes]
            kernels.grad(logits, softmax, upstream, buffer, classes.start)
            gradients.add(classes, buffer)

    hidden_grad = gradients.hidden_sum
    if hidden_grad is not None:
        hidden_grad = gradients.unscaled(hidden_grad)
        if settings.group is not None:
            torch.distributed.all_reduce(hidden_grad, group=group_named(settings.group))
        hidden_grad = hidden_grad.to(hidden.dtype).view(hidden.shape)
    found = (hidden_grad, gradients.weight_grad, gradients.bias_grad)
    return [each for each in found if each is not None]


def _new_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, needs: Sequence[bool]
) -> list[Tensor]:
    pairs = zip((hidden, weight, bias), needs, strict=True)
    return [each.new_empty(each.shape) for each, needed in pairs if needed and each is not None]


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Tensor]) -> None:
    *tensors, keeps, ctx.settings = args
    kept = results[-1] if keeps else None
    mark_constants(ctx, results, ctx.settings, kept)
    ctx.save_for_backward(*tensors, results[0], kept)


def _backward(ctx: Any, *grads: Tensor | None) -> dict[str, Tensor]:
    upstream, needs = stats_in(grads, ctx.settings), list(ctx.needs_input_grad[:3])
    found = _GRADIENTS(
        *ctx.saved_tensors, upstream.log_probs, upstream.entropy, needs, ctx.settings
    )
    names = [name for name, needed in zip(_INPUTS, needs, strict=True) if needed]
    return dict(zip(names, found, strict=True))


OP = CompositeOp(
    "linear_log_probs",
    _forward,
    lambda hidden, weight, bias, target, *rest: _new_results(target, weight, *rest),
    save=_save,
    backward=_backward,
)
_GRADIENTS = CompositeOp(
    "linear_log_probs_backward",
    _gradients,
    lambda hidden, weight, bias, *rest: _new_gradients(hidden, weight, bias, needs=rest[-2]),
)
