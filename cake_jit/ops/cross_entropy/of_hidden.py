"""`linear_cross_entropy`'s forward and backward, a chunk of tokens at a time.

Where the loss is one number and the vocabulary whole, forward makes the gradients while it has each
chunk's logits, and backward only scales them. Otherwise backward makes the logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.formats import ceil_div
from cake_jit.ops import library
from cake_jit.ops.arguments import as_matrix, without_autocast
from cake_jit.ops.cross_entropy.call import SCHEMA, Settings
from cake_jit.ops.cross_entropy.kernels import Kernels, group_named, new_finished
from cake_jit.ops.cross_entropy.of_logits import upstream
from cake_jit.ops.derivatives import refuse_second_order

CHUNK_BYTES = 1 << 30  # of logits


def _lift(settings: Settings) -> float:
    """The logits' gradient is made this much too large, and not yet divided, to suit FP16."""
    return 256 / max(settings.logit_scale, 1) / max(100 * settings.z_loss, 1)


class _Chunks:
    """Makes the logits of each chunk, and adds up in FP32 the gradients that follow from theirs."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, needs: Sequence[bool]
    ) -> None:
        self._hidden, self._weight, self._bias = as_matrix(hidden), weight, bias
        self._sums = _new_sums(hidden, weight, bias, needs)
        for each in self._sums if not len(self._hidden) else ():
            if each is not None:
                each.zero_()

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        tokens, width = len(self._hidden), len(self._weight)
        most = max(CHUNK_BYTES // max(width * self._hidden.element_size(), 1), 1)
        size = max(ceil_div(tokens, max(ceil_div(tokens, most), 1)), 1)
        # Rows that start at multiples of 16 bytes let cuBLAS take its fast kernels.
        buffer = self._hidden.new_empty(size, ceil_div(width, 8) * 8)[:, :width]
        for first in range(0, tokens, size):
            rows = slice(first, min(first + size, tokens))
            logits = buffer[: rows.stop - first]
            if self._bias is None:
                torch.mm(self._hidden[rows], self._weight.t(), out=logits)
            else:
                torch.addmm(self._bias, self._hidden[rows], self._weight.t(), out=logits)
            yield rows, logits

    def add(self, rows: slice, gradient: Tensor) -> None:
        (of_hidden, of_weight, of_bias), first = self._sums, rows.start == 0
        if of_hidden is not None:
            _multiply_into(as_matrix(of_hidden)[rows], gradient, self._weight, add=False)
        if of_weight is not None:
            _multiply_into(of_weight, gradient.t(), self._hidden[rows], add=not first)
        if of_bias is not None:
            (of_bias.copy_ if first else of_bias.add_)(gradient.sum(0, dtype=torch.float32))

    def sums(self) -> list[Tensor]:
        return [each for each in self._sums if each is not None]


def _new_sums(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, needs: Sequence[bool]
) -> list[Tensor | None]:
    return [
        tensor.new_empty(tensor.shape, dtype=torch.float32)
        if needed and tensor is not None
        else None
        for tensor, needed in zip((hidden, weight, bias), needs, strict=True)
    ]


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """`out` is FP32, whatever the factors are. Only CUDA has a product for that."""
    if out.is_cuda and a.dtype != out.dtype:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(a.float(), b.float(), beta=int(add))


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    needs: list[bool],
    *given: Any,
) -> list[Tensor]:
    """The loss, what backward needs of the rows, and the sums that `needs` asks for."""
    settings, targets = Settings(*given), target.contiguous().view(-1)
    whole, chunks = Kernels(settings, targets), _Chunks(hidden, weight, bias, needs)
    stats, finished = whole.new_stats(), new_finished(target, settings.reduction)
    if target.is_cpu and settings.group is None:
        whole.check_targets(len(weight))
    with without_autocast(hidden):
        for rows, logits in chunks:
            kernels = Kernels(settings, targets[rows])
            if any(needs):
                kernels.fused(logits, None, stats.new_full((), _lift(settings)), stats[rows])
                chunks.add(rows, logits)
            else:
                kernels.stats(
                    logits, stats[rows.start :] if rows.stop == len(targets) else stats[rows]
                )
    whole.finish(stats, len(weight), finished)
    return [*finished, *chunks.sums()]


def _forward_fake(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    needs: list[bool],
    *given: Any,
) -> list[Tensor]:
    return [
        *new_finished(target, Settings(*given).reduction),
        *_sums_fake(hidden, weight, bias, target, needs),
    ]


def _sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    needs: list[bool],
    *rest: Any,
) -> list[Tensor]:
    """The same sums from logits that are made again. `factors` multiplies each row's gradient."""
    softmax, totals, factors, *given = rest
    settings, targets = Settings(*given), target.contiguous().view(-1)
    chunks, factors = _Chunks(hidden, weight, bias, needs), upstream(factors)
    undivided = torch.stack([torch.ones_like(totals[0]), totals[1]])
    with without_autocast(hidden):
        for rows, logits in chunks:
            of_rows = factors[rows] if factors.dim() else factors
            Kernels(settings, targets[rows]).grad(logits, softmax[rows], undivided, of_rows, logits)
            chunks.add(rows, logits)
    sums = chunks.sums()
    if needs[0] and settings.group is not None:
        torch.distributed.all_reduce(sums[0], group=group_named(settings.group))
    return sums


def _sums_fake(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, needs: list[bool], *_: Any
) -> list[Tensor]:
    return [each for each in _new_sums(hidden, weight, bias, needs) if each is not None]


_INPUTS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor target, bool[] needs"
FORWARD_OP = library.define(
    f"linear_cross_entropy({_INPUTS}, {SCHEMA}) -> Tensor[]",
    _forward,
    _forward_fake,
    has_gradient=True,
)
_SUMS_OP = library.define(
    f"linear_cross_entropy_backward({_INPUTS}, Tensor softmax, Tensor totals, "
    f"Tensor factors, {SCHEMA}) -> Tensor[]",
    _sums,
    _sums_fake,
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.settings, ctx.dtype, ctx.summed = Settings(*inputs[5:]), inputs[0].dtype, inputs[4]
    # An exported program may meet other frozen tensors than it was traced with.
    pairs = zip(inputs[:3], ctx.summed, strict=True)
    ctx.has_sums = all(summed or each is None or not each.requires_grad for each, summed in pairs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[3], *output[1:3], *(output[3:] if ctx.has_sums else inputs[:3]))


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    refuse_second_order("linear_cross_entropy")
    (target, softmax, totals, *kept), needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    # What is ignored has no gradient, even where a division by zero tokens came after.
    counted, lift = target != ctx.settings.ignore_index, _lift(ctx.settings)
    grad = grad.where(counted if ctx.settings.reduction == "none" else counted.any(), 0)
    if ctx.has_sums:
        sums, summed, factor = kept, ctx.summed, grad
    else:
        factor = grad.abs().amax().clamp(min=1e-30) if grad.numel() else grad.new_ones(())
        summed, factors = needs, grad / factor * lift
        sums = _SUMS_OP(*kept, target, needs, softmax, totals, factors, *ctx.settings)
    # With every target ignored the sums are zero, and so is the divisor.
    factor, found = factor / (totals[0].clamp(min=1) * lift), iter(sums)
    in_order: list[Any] = [next(found) if each else None for each in summed]
    return [
        _scaled(total, factor, ctx.dtype) if needed else None
        for total, needed in zip(in_order, needs, strict=True)
    ]


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """With no FP32 temporary, which for the weight would be as large as its sum."""
    if not library.is_direct((total, factor), hide_from_profiler=True):
        return (total * factor).to(dtype)
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))


def _op_backward(ctx: Any, grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grads[0]), *[None] * (2 + len(Settings._fields))


library.set_gradient(FORWARD_OP, _op_backward, _keep)
