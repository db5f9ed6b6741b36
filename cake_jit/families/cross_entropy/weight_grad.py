"""The gradient of `linear_cross_entropy`'s weight, in no more memory than the plain loss takes.

It is an FP32 sum over the tokens, which is scaled and then rounded once. The whole sum is larger
than the logits of a small batch, so what is kept until backward depends on the number of tokens:

    many     the sum, to which each chunk of tokens adds
    fewer    the logits' gradient, from which backward makes the sum a slice of classes at a time
    fewest   nothing, and backward makes each slice's logits again

One flat buffer holds any of them, so that a compiled graph serves every batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from cake_jit.families.cross_entropy.call import Settings
from cake_jit.families.cross_entropy.kernels import Kernels, upstream
from cake_jit.families.head_gemm.head import Block, Head
from cake_jit.formats import ceil_div
from cake_jit.ops.arguments import without_autocast
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.gemm import padded
from cake_jit.ops.views import rows_of

_SPARE = 8  # values at the buffer's end, since a tracer gives a size of 0 or 1 a graph of its own


def keeps_the_sum(hidden: Tensor) -> bool:
    return rows_of(hidden) * hidden.element_size() > 4 * hidden.shape[-1]


def new_kept(hidden: Tensor, weight: Tensor) -> Tensor:
    """Its size has no branch on the number of tokens, which may be symbolic."""
    tokens, (classes, width) = rows_of(hidden), weight.shape
    # From here on the logits' gradient, beside the weight's, is below the plain loss's peak.
    least = ceil_div(2 * width, 3) if hidden.dtype == torch.float32 else ceil_div(width, 4)
    rows = torch.sym_min(tokens, 4 // hidden.element_size() * width)
    rows = torch.sym_min(rows, tokens // torch.sym_max(least, 1) * 8 * width)
    return hidden.new_empty(rows * padded(classes) + _SPARE)


def holds_any(kept: Tensor) -> bool:
    return len(kept) > _SPARE


def as_sum(kept: Tensor, weight: Tensor) -> Tensor:
    return kept.view(torch.float32)[: weight.numel()].view(weight.shape)


def as_logits(kept: Tensor, weight: Tensor) -> Tensor:
    return kept[:-_SPARE].view(-1, padded(len(weight)))[:, : len(weight)]


def _weight_grad(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    kept: Tensor,
    softmax: Tensor,
    totals: Tensor,
    factors: Tensor,
    factor: Tensor,
    settings: Settings,
    class_weights: Tensor | None,
) -> Tensor:
    """`factors` multiplies each row's gradient, as it did in `kept`, and `factor` the sum."""
    out = weight.new_empty(weight.shape)
    if not target.numel() or not out.numel():
        return out.zero_()
    if keeps_the_sum(hidden):
        return torch.mul(as_sum(kept, weight), factor, out=out)
    head = Head(hidden, weight, bias, target, settings.ignore_index)
    if holds_any(kept) and head.skips_ignored:
        head.write_weight_grad(as_logits(kept, weight), factor, out)
        return out
    softmax, factors = head.by_row(softmax), head.by_row(upstream(factors))
    undivided = torch.stack([torch.ones_like(totals[0]), totals[1]])

    def logits_grad(classes: slice) -> Tensor:
        if holds_any(kept):
            return as_logits(kept, weight)[:, classes]
        count = classes.stop - classes.start
        logits = hidden.new_empty(target.numel(), padded(count))[:, :count]
        head.logits(Block(classes=classes), logits)
        shard = settings._replace(vocab_start=settings.vocab_start + classes.start)
        Kernels(shard, head.target, class_weights).grad(logits, softmax, undivided, factors, logits)
        return logits

    with without_autocast(hidden):
        for classes, total in _slices(out, target.numel()):
            head.add_weight_grad(Block(classes=classes), logits_grad(classes), total)
            if out.is_cuda:
                torch.mul(total, factor, out=out[classes])
            else:  # where that would make an FP32 temporary
                out[classes] = total.mul_(factor)
    return out


def _slices(out: Tensor, tokens: int) -> Iterator[tuple[slice, Tensor]]:
    """Slices of the classes, each with room for its FP32 sum.

    That is in the rows of `out` that come next, so slices shrink as those run out. The last few
    share a buffer of an eighth of the logits' size.
    """
    (classes, width), first = out.shape, 0
    most, least = padded(classes // 8 + 1), padded(tokens * classes // (16 * width) + 1)
    if out.dtype == torch.float32:
        for first in range(0, classes, most):
            yield slice(first, min(first + most, classes)), out[first : first + most]
        return
    while (count := min(most, (classes - first) // 24 * 8)) >= least:
        following = out[first + count : first + 3 * count].view(-1)
        yield slice(first, first + count), following.view(torch.float32).view(count, width)
        first += count
    spare = out.new_empty(least, width, dtype=torch.float32)
    for start in range(first, classes, least):
        yield slice(start, min(start + least, classes)), spare[: classes - start]


OP = CompositeOp(
    "linear_cross_entropy_weight_grad",
    _weight_grad,
    lambda hidden, weight, *_: weight.new_empty(weight.shape),
)
