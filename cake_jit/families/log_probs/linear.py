"""`linear_log_probs`'s forward and backward, a chunk of logits at a time.

A chunk is every token's logits for a slice of the classes. In forward each gives one partial a row.
Backward makes the same chunks again. One GEMM then sums over all the tokens for a slice of the
weight's gradient, so that needs no FP32 copy.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.log_probs.call import Settings, mark_constants, new_results, stats_in
from cake_jit.families.log_probs.kernels import Kernels, Upstream
from cake_jit.families.log_probs.vocabulary import group_named
from cake_jit.formats import ceil_div
from cake_jit.ops.arguments import without_autocast
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.gemm import linear_into, multiply_into, padded
from cake_jit.ops.views import as_matrix

CHUNK_BYTES = 1 << 29
CLASS_MULTIPLE = 256  # a GEMM's widest tile
_INPUTS = ("hidden", "weight", "bias")


class _Chunks:
    """Gives each slice of the classes with its logits, which the next overwrite."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden, self._weight, self._bias = as_matrix(hidden).to(weight.dtype), weight, bias
        classes = len(weight)
        count = ceil_div(len(self.hidden) * classes * weight.element_size(), CHUNK_BYTES)
        tiles = ceil_div(classes, max(count, 1) * CLASS_MULTIPLE)
        self._size = max(min(tiles * CLASS_MULTIPLE, classes), 1)

    def __len__(self) -> int:
        return ceil_div(len(self._weight), self._size)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        buffer = self.hidden.new_empty(len(self.hidden), padded(self._size))
        for first in range(0, len(self._weight), self._size):
            classes = slice(first, min(first + self._size, len(self._weight)))
            logits = buffer[:, : classes.stop - first]
            bias = None if self._bias is None else self._bias[classes]
            linear_into(logits, self.hidden, self._weight[classes], bias)
            yield classes, logits


def _partials(kernels: Kernels, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    chunks = _Chunks(hidden, weight, bias)
    partials = kernels.new_partials(len(chunks))
    for part, (classes, logits) in enumerate(chunks):
        kernels.stats(logits, partials[part], classes.start)
    return partials


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, settings: Settings
) -> list[Tensor]:
    kernels, results = Kernels(settings, target), new_results(target, settings)
    with without_autocast(hidden):
        partials = _partials(kernels, hidden, weight, bias)
    kernels.finish(partials, len(weight), results)
    return results


class _Gradients:
    """Those of hidden, weight and bias that `needs` asks for, from each chunk's of the logits.

    Args:
        hidden: A matrix, in the weight's dtype.
        unscale: Multiplies each, before it is rounded.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, needs: Sequence[bool], unscale: Tensor | None
    ) -> None:
        self._hidden, self._weight, self._unscale = hidden, weight, unscale
        self.hidden_sum = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needs[0] else None
        self.weight_grad = weight.new_empty(weight.shape) if needs[1] else None
        self.bias_grad = weight.new_empty(len(weight)) if needs[2] else None

    def add(self, classes: slice, logits_grad: Tensor) -> None:
        if self.hidden_sum is not None:
            weight, most = self._weight[classes], logits_grad.numel()
            multiply_into(self.hidden_sum, logits_grad, weight, add=True, most_widened=most)
        if self.weight_grad is not None:
            self._write_weight_grad(self.weight_grad[classes], logits_grad)
        if self.bias_grad is not None:
            self.bias_grad[classes] = self.unscaled(logits_grad.sum(0, dtype=torch.float32))

    def unscaled(self, total: Tensor) -> Tensor:
        return total if self._unscale is None else total.mul_(self._unscale)

    def _write_weight_grad(self, out: Tensor, logits_grad: Tensor) -> None:
        if self._unscale is None:
            torch.mm(logits_grad.t(), self._hidden, out=out)
        else:
            total = torch.empty_like(out, dtype=torch.float32)
            multiply_into(total, logits_grad.t(), self._hidden, add=False)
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
    return Upstream(*(None if each is None else each / unscale for each in upstream)), unscale


def _gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    softmax: Tensor,
    log_probs_grad: Tensor | None,
    entropy_grad: Tensor | None,
    needs: list[bool],
    settings: Settings,
) -> list[Tensor]:
    if not target.numel():
        return [each.zero_() for each in _new_gradients(hidden, weight, bias, needs)]
    kernels, chunks = Kernels(settings, target), _Chunks(hidden, weight, bias)
    counted = target.reshape(-1) != settings.ignore_index
    upstream, unscale = Upstream.of(log_probs_grad, entropy_grad), None
    if weight.dtype == torch.float16:
        upstream, unscale = _scaled_for_fp16(upstream, counted, settings)
    # An ignored row may hold NaN, which its gradient of zero would carry into the weight's.
    cleared = chunks.hidden.where(counted[:, None], 0) if needs[1] else chunks.hidden
    gradients = _Gradients(cleared, weight, needs, unscale)
    with without_autocast(hidden):
        for classes, logits in chunks:
            kernels.grad(logits, softmax, upstream, logits, classes.start)
            gradients.add(classes, logits)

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
    *tensors, ctx.settings = args
    mark_constants(ctx, results, ctx.settings)
    ctx.save_for_backward(*tensors, results[0])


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
    lambda hidden, weight, bias, target, settings: new_results(target, settings),
    save=_save,
    backward=_backward,
)
_GRADIENTS = CompositeOp(
    "linear_log_probs_backward",
    _gradients,
    lambda hidden, weight, bias, *rest: _new_gradients(hidden, weight, bias, needs=rest[-2]),
)
