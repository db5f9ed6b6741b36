"""`linear_cross_entropy`'s forward and backward, a chunk of tokens at a time.

Where the loss is one number and the vocabulary whole, forward makes the gradients while it has each
chunk's logits, and backward only scales them. Otherwise backward makes the logits again.
weight_grad.py says what stands in for the weight's gradient in a small batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.cross_entropy import from_epilogue, weight_grad
from cake_jit.families.cross_entropy.call import Settings
from cake_jit.families.cross_entropy.kernels import Kernels, new_finished, upstream
from cake_jit.families.cross_entropy.weighted_op import WeightedOp
from cake_jit.families.head_gemm.head import Block, Head
from cake_jit.formats import ceil_div
from cake_jit.ops.arguments import is_certain, refuse_shape, without_autocast
from cake_jit.ops.gemm import padded, scaled_sum
from cake_jit.ops.views import as_matrix
from cake_jit.ops.vocabulary import group_named

CHUNK_BYTES = 1 << 30  # of logits
CHUNK_TOKENS = 4096  # for our GEMMs, since hidden's gradient has too few tiles with fewer


def _lift(settings: Settings) -> float:
    """The logits' gradient is made this much too large, and not yet divided, to suit FP16."""
    return 256 / max(settings.logit_scale, 1) / max(100 * settings.z_loss, 1)


def sums_for(needs: Sequence[bool], hidden: Tensor) -> list[bool]:
    """The ops' `needs`: the FP32 sums for hidden, weight and bias.

    Unless the batch is known to be large, a fourth asks for `weight_grad.new_kept` in place of the
    weight's sum.
    """
    is_large = is_certain(weight_grad.keeps_the_sum(hidden))
    return [needs[0], False, needs[2], True] if needs[1] and not is_large else list(needs)


class _Chunks:
    """Makes the logits of each chunk, and adds up in FP32 the gradients that follow from theirs."""

    def __init__(self, head: Head, hidden: Tensor, needs: Sequence[bool]) -> None:
        self._head, weight = head, head.weight
        found = _new_sums(hidden, weight, head.bias, needs)
        self.sums = [each for each in found if each is not None]
        if not len(head.hidden):
            for each in self.sums:
                each.zero_()
        self._hidden_sum, self._weight_sum, self._bias_sum, kept = found
        self._kept_logits = None
        if kept is not None and weight_grad.holds_any(kept):
            if weight_grad.keeps_the_sum(hidden):
                self._weight_sum = weight_grad.as_sum(kept, weight)
            else:
                self._kept_logits = weight_grad.as_logits(kept, weight)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        tokens, width = len(self._head.hidden), len(self._head.weight)
        most = CHUNK_BYTES // max(width * self._head.hidden.element_size(), 1)
        most = max(most, CHUNK_TOKENS if self._head.skips_ignored else 1)
        size = max(ceil_div(tokens, max(ceil_div(tokens, most), 1)), 1)
        if (buffer := self._kept_logits) is None:
            buffer = self._head.hidden.new_empty(size, padded(width))[:, :width]
        for first in range(0, tokens, size):
            rows = slice(first, min(first + size, tokens))
            logits = buffer[rows] if buffer is self._kept_logits else buffer[: rows.stop - first]
            self._head.logits(Block(rows), logits)
            yield rows, logits

    def add(self, rows: slice, gradient: Tensor) -> None:
        if self._hidden_sum is not None:
            self._head.add_hidden_grad(Block(rows), gradient, as_matrix(self._hidden_sum))
        if self._weight_sum is not None:
            self._head.add_weight_grad(Block(rows), gradient, self._weight_sum)
        if self._bias_sum is not None:
            part = gradient.sum(0, dtype=torch.float32)
            (self._bias_sum.copy_ if rows.start == 0 else self._bias_sum.add_)(part)


def _new_sums(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, needs: Sequence[bool]
) -> list[Tensor | None]:
    sums = [
        tensor.new_empty(tensor.shape, dtype=torch.float32)
        if needed and tensor is not None
        else None
        for tensor, needed in zip((hidden, weight, bias), needs[:3], strict=True)
    ]
    return [*sums, weight_grad.new_kept(hidden, weight) if any(needs[3:]) else None]


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    needs: list[bool],
    settings: Settings,
    class_weights: Tensor | None,
) -> list[Tensor]:
    """The loss, what backward needs of the rows, and the sums that `needs` asks for."""
    if len(weight) > 2**30:
        raise refuse_shape("weight", weight, "at most 2^30 rows, one for each class")
    head = Head(hidden, weight, bias, target, settings.ignore_index)
    whole, chunks = Kernels(settings, target, class_weights), _Chunks(head, hidden, needs)
    stats, finished = whole.new_stats(), new_finished(target, settings.reduction)
    if target.is_cpu and settings.group is None:
        whole.check_targets(len(weight))
    with without_autocast(hidden):
        if any(needs):
            for rows, logits in chunks:
                kernels = Kernels(settings, head.target[rows], class_weights)
                kernels.fused(logits, None, stats.new_full((), _lift(settings)), stats[rows])
                chunks.add(rows, logits)
        elif not from_epilogue.try_stats(head, settings, stats):
            for rows, logits in chunks:
                kernels = Kernels(settings, head.target[rows], class_weights)
                is_last = rows.stop == target.numel()  # a shard's last row of stats comes along
                kernels.stats(logits, stats[rows.start :] if is_last else stats[rows])
    head.to_tokens(stats[: target.numel()])
    whole.finish(stats, len(weight), finished)
    return [*finished, *chunks.sums]


def _forward_fake(*args: Any) -> list[Tensor]:
    target, settings = args[3], args[5]
    return [*new_finished(target, settings.reduction), *_sums_fake(*args)]


def _sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    needs: list[bool],
    softmax: Tensor,
    totals: Tensor,
    factors: Tensor,
    settings: Settings,
    class_weights: Tensor | None,
) -> list[Tensor]:
    """The same sums from logits that are made again. `factors` multiplies each row's gradient."""
    head = Head(hidden, weight, bias, target, settings.ignore_index)
    chunks = _Chunks(head, hidden, needs)
    softmax, factors = head.by_row(softmax), head.by_row(upstream(factors))
    undivided = torch.stack([torch.ones_like(totals[0]), totals[1]])
    with without_autocast(hidden):
        for rows, logits in chunks:
            row_factors = factors[rows] if factors.dim() else factors
            kernels = Kernels(settings, head.target[rows], class_weights)
            kernels.grad(logits, softmax[rows], undivided, row_factors, logits)
            chunks.add(rows, logits)
    sums = chunks.sums
    if needs[0] and settings.group is not None:
        torch.distributed.all_reduce(sums[0], group=group_named(settings.group))
    return sums


def _sums_fake(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, needs: list[bool], *_: Any
) -> list[Tensor]:
    return [each for each in _new_sums(hidden, weight, bias, needs) if each is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.dtype, ctx.summed, ctx.settings = inputs[0].dtype, inputs[4], inputs[5]
    defers = any(ctx.summed[3:])
    # An exported program may meet other frozen tensors than it was traced with.
    pairs = zip(inputs[:3], (ctx.summed[0], ctx.summed[1] or defers, ctx.summed[2]), strict=True)
    ctx.has_sums = all(summed or each is None or not each.requires_grad for each, summed in pairs)
    ctx.mark_non_differentiable(*output[1:])
    tensors = inputs[:3] if defers or not ctx.has_sums else (None, None, None)
    results = output[1:] if ctx.has_sums else output[1:3]
    ctx.save_for_backward(*tensors, inputs[3], inputs[6], *results)


def _backward(ctx: Any, grad: Tensor, *_: None) -> dict[str, Tensor]:
    hidden, weight, bias, target, class_weights, softmax, totals, *sums = ctx.saved_tensors
    inputs, needs = (hidden, weight, bias, target), ctx.needs_input_grad[:3]
    # What is ignored has no gradient, even where a division by zero tokens came after.
    counted, lift = target != ctx.settings.ignore_index, _lift(ctx.settings)
    any_counted = counted.any()
    grad = grad.where(counted if ctx.settings.reduction == "none" else any_counted, 0)
    if ctx.has_sums:
        summed, factor, factors = ctx.summed, grad, None
    else:
        factor = grad.abs().amax().clamp(min=1e-30) if grad.numel() else grad.new_ones(())
        summed, factors = sums_for(needs, hidden), grad / factor * lift
        sums = _SUMS(*inputs, summed, softmax, totals, factors, ctx.settings, class_weights)
    # With every target ignored the sums are zero, and so is the divisor.
    factor, found = factor / (totals[0].where(any_counted, 1) * lift), iter(sums)
    in_order = [next(found) if each else None for each in summed[:3]]
    gradients = {}
    if needs[1] and any(summed[3:]):  # first, so that its scratch is freed before the others come
        factors = grad.new_full((), lift) if factors is None else factors
        rest = (next(found), softmax, totals, factors, factor)
        gradients["weight"] = weight_grad.OP(*inputs, *rest, ctx.settings, class_weights)
    for name, total, needed in zip(("hidden", "weight", "bias"), in_order, needs, strict=True):
        if needed and total is not None:
            gradients[name] = scaled_sum(total, factor, ctx.dtype)
    return gradients


LOSS = WeightedOp("linear_cross_entropy", _forward, _forward_fake, save=_save, backward=_backward)
_SUMS = WeightedOp("linear_cross_entropy_backward", _sums, _sums_fake)
