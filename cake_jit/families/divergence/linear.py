"""`linear_divergence`'s forward and backward, a chunk of tokens at a time.

Where the result is one number, forward makes the gradients while it has each chunk's logits, and
backward only scales them. Otherwise backward makes both models' logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.families.divergence import from_logits
from cake_jit.families.divergence.call import Settings
from cake_jit.families.head_gemm.head import Block, Head
from cake_jit.formats import ceil_div
from cake_jit.ops.arguments import without_autocast
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.gemm import padded, scaled_sum
from cake_jit.ops.views import as_matrix, rows_of

CHUNK_BYTES = 1 << 30  # of both models' logits together
CHUNK_HIDDEN = 1 << 22  # values for our GEMMs, since hidden's gradient has too few tiles with fewer
STUDENT = ("student_hidden", "student_weight", "student_bias")


class Layer(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def lift(settings: Settings) -> float:
    """The logits' gradient is made this much too large, and not yet divided, to suit FP16."""
    if settings.kind == "cosine":
        return 64.0
    return 64 * settings.temperature / settings.student_logit_scale


class _Chunk(NamedTuple):
    rows: slice
    student: Tensor  # logits, which the next chunk's overwrite
    teacher: Tensor
    mask: Tensor | None


class Chunks:
    """Makes both models' logits for each chunk of rows, and adds up the student's gradients."""

    def __init__(
        self, student: Layer, teacher: Layer, mask: Tensor | None, needs: Sequence[bool]
    ) -> None:
        self.head = Head(*student, mask, ignore_index=False)
        self._teacher = self.head.beside(*teacher)
        self._mask = None if mask is None else self.head.target
        self._sums = _new_sums(student, needs)
        self.sums = [each for each in self._sums if each is not None]
        if not len(self.head.hidden):
            for each in self.sums:
                each.zero_()

    def __iter__(self) -> Iterator[_Chunk]:
        heads = self.head, self._teacher
        (tokens, width), classes = self.head.hidden.shape, len(self.head.weight)
        row_bytes = classes * sum(each.hidden.element_size() for each in heads)
        least = ceil_div(CHUNK_HIDDEN, width) if self.head.skips_ignored else 1
        most = max(CHUNK_BYTES // max(row_bytes, 1), least)
        size = max(ceil_div(tokens, max(ceil_div(tokens, most), 1)), 1)
        buffers = [each.hidden.new_empty(size, padded(classes)) for each in heads]
        for first in range(0, tokens, size):
            rows = slice(first, min(first + size, tokens))
            student, teacher = (each[: rows.stop - first, :classes] for each in buffers)
            self.head.logits(Block(rows), student)
            self._teacher.logits(Block(rows), teacher)
            yield _Chunk(rows, student, teacher, None if self._mask is None else self._mask[rows])

    def add_gradient(self, rows: slice, gradient: Tensor) -> None:
        """Adds what follows from the gradient of these rows' logits."""
        hidden_sum, weight_sum, bias_sum = self._sums
        if hidden_sum is not None:
            self.head.add_hidden_grad(Block(rows), gradient, as_matrix(hidden_sum))
        if weight_sum is not None:
            self.head.add_weight_grad(Block(rows), gradient, weight_sum)
        if bias_sum is not None:
            part = gradient.sum(0, dtype=torch.float32)
            (bias_sum.copy_ if rows.start == 0 else bias_sum.add_)(part)


def _new_sums(student: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
    return [
        each.new_empty(each.shape, dtype=torch.float32) if needed and each is not None else None
        for each, needed in zip(student, needs, strict=True)
    ]


def new_results(hidden: Tensor, reduction: str) -> list[Tensor]:
    """The result, the entropy, each token's summary, and each one's weight in the result."""
    tokens = hidden.shape[:-1]
    summary = (rows_of(hidden), from_logits.SUMMARY_WIDTH)
    shapes = [tokens if reduction == "none" else (), tokens, summary, ()]
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in shapes]


def _forward(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    mask: Tensor | None,
    needs: list[bool],
    reduction: str,
    settings: Settings,
) -> list[Tensor]:
    """`new_results`, and then the sums that `needs` asks for."""
    student = Layer(student_hidden, student_weight, student_bias)
    teacher = Layer(teacher_hidden, teacher_weight, teacher_bias)
    result, entropy, summary, share = new_results(student_hidden, "none")
    by_row = result.view(-1), entropy.view(-1), summary
    chunks = Chunks(student, teacher, mask, needs)
    factors = result.new_full((result.numel(),), lift(settings))
    with without_autocast(student_hidden):
        for rows, logits, *rest in chunks:
            out = [each[rows] for each in by_row]
            if not chunks.sums:
                from_logits.FORWARD.run((logits, *rest, settings), out)
                continue
            inputs = (logits, *rest, factors[rows], settings)
            from_logits.FUSED.run(inputs, [*out, logits])
            chunks.add_gradient(rows, logits)
    for each in by_row:
        chunks.head.to_tokens(each)
    share.fill_(1)
    if reduction == "mean":
        counted = share * (result.numel() if mask is None else mask.sum())
        result, share = result.sum() / counted, share / counted.clamp(min=1)
    elif reduction == "sum":
        result = result.sum()
    return [result, entropy, summary, share, *chunks.sums]


def _forward_fake(*args: Any) -> list[Tensor]:
    *tensors, needs, reduction, _ = args
    return [*new_results(tensors[0], reduction), *sums_fake(*tensors, needs)]


def _sums(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    mask: Tensor | None,
    needs: list[bool],
    summary: Tensor,
    upstream: Tensor,
    settings: Settings,
) -> list[Tensor]:
    """The same sums from logits that are made again, and then the factor that they still lack."""
    student = Layer(student_hidden, student_weight, student_bias)
    teacher = Layer(teacher_hidden, teacher_weight, teacher_bias)
    upstream = upstream.expand(student_hidden.shape[:-1])
    upstream = (upstream if mask is None else upstream.where(mask, 0)).flatten()
    largest = upstream.abs().amax().clamp(min=1e-30) if len(upstream) else upstream.new_ones(())
    chunks = Chunks(student, teacher, mask, needs)
    summary, factors = map(chunks.head.by_row, (summary, upstream / largest * lift(settings)))
    with without_autocast(student_hidden):
        for rows, logits, *rest in chunks:
            inputs = (logits, *rest, summary[rows], factors[rows], settings)
            from_logits.BACKWARD.run(inputs, [logits])
            chunks.add_gradient(rows, logits)
    return [*chunks.sums, largest]


def sums_fake(*args: Any) -> list[Tensor]:
    student, needs = args[:3], args[7]
    return [each for each in _new_sums(student, needs) if each is not None]


def has_sums(student: Sequence[Tensor | None], needs: Sequence[bool]) -> bool:
    """An exported program may meet other frozen tensors than it was traced with."""
    pairs = zip(student, needs, strict=True)
    return all(summed or each is None or not each.requires_grad for each, summed in pairs)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, ctx.summed, _, ctx.settings = inputs
    _, entropy, summary, share, *sums = output
    ctx.dtype = tensors[0].dtype
    ctx.has_sums = has_sums(tensors[:3], ctx.summed)
    ctx.mark_non_differentiable(entropy, summary, share, *sums)
    ctx.save_for_backward(share, *(sums if ctx.has_sums else [*tensors, summary]))


def _backward(ctx: Any, grad: Tensor, *_: None) -> dict[str, Tensor]:
    share, *saved = ctx.saved_tensors
    if ctx.has_sums:
        summed, sums, factor = ctx.summed, saved, grad
    else:
        *tensors, summary = saved
        summed = list(ctx.needs_input_grad[:3])
        *sums, factor = _SUMS(*tensors, summed, summary, grad, ctx.settings)
    factor = factor * share * (1 / lift(ctx.settings))
    names = [name for name, each in zip(STUDENT, summed, strict=True) if each]
    return {
        name: scaled_sum(each, factor, ctx.dtype) for name, each in zip(names, sums, strict=True)
    }


FORWARD = CompositeOp("linear_divergence", _forward, _forward_fake, save=_save, backward=_backward)
_SUMS = CompositeOp(
    "linear_divergence_backward",
    _sums,
    lambda *args: [*sums_fake(*args), args[0].new_empty((), dtype=torch.float32)],
)
