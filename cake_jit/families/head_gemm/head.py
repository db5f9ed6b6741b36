"""A model's last layer over a batch, for the losses that never hold all its logits."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.formats import ceil_div
from cake_jit.jit.load import Binding
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.gemm import linear_into, multiply_into
from cake_jit.ops.views import aligned, as_matrix
from cake_jit.routing.dispatch import find

PARTIAL_CLASSES = 256  # kPartialCols of problem.h
PARTIAL_WORDS = 8  # of a TokenPartial


class Block(NamedTuple):
    """Of the logits. A sum over blocks is overwritten by the first, so they must come in order."""

    rows: slice = slice(0, None)
    classes: slice = slice(0, None)  # from a multiple of 8


class Transform(NamedTuple):
    logit_scale: float
    softcap: float | None
    temperature: float


class _Gemms(NamedTuple):
    logits: Binding
    hidden_grad: Binding
    weight_grad: Binding


class Head:
    """Its GEMMs work on *rows*, which are the tokens in an order of its choice.

    With our kernels, the tokens that are ignored come last, and no GEMM touches them. Their
    logits then hold anything, and the gradient that is given for them must be zero. The order
    depends only on the targets and on the tensors' shapes, so backward finds the same.
    With no `target`, every token counts and the GEMMs are PyTorch's.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor | None = None,
        ignore_index: int = 0,
    ) -> None:
        self.hidden, self.weight, self.bias = as_matrix(hidden), weight, bias
        self._gemms: _Gemms | None = None
        if target is None:
            return
        self.target, self._ignore_index = target.resolve_neg().contiguous().view(-1), ignore_index
        tokens, width = self.hidden.shape
        self._gemms = _find_gemms(weight.device, weight.dtype, tokens, width, len(weight))
        if self._gemms is not None:
            is_ignored = self.target == ignore_index
            self._tokens = is_ignored.argsort(stable=True)  # of each row
            self._counted = (~is_ignored).sum(dtype=torch.int32)
            self.hidden, self.target = self.by_row(self.hidden), self.by_row(self.target)
            self.weight, self.bias = aligned(weight), None if bias is None else aligned(bias)

    def beside(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Head":
        """Another model's head over the same rows, whose tokens are therefore already in order."""
        if self._gemms is None:
            return Head(hidden, weight, bias)
        return Head(self.by_row(as_matrix(hidden)), weight, bias, self.target, self._ignore_index)

    @property
    def skips_ignored(self) -> bool:
        return self._gemms is not None

    def by_row(self, by_token: Tensor) -> Tensor:
        """A tensor with no dimensions is one value for all."""
        if self._gemms is None or by_token.dim() == 0:
            return by_token
        return by_token.index_select(0, self._tokens)

    def to_tokens(self, by_row: Tensor) -> None:
        """Puts a small tensor into the tokens' order."""
        if self._gemms is not None:
            by_row.index_copy_(0, self._tokens, by_row.clone())

    def logits(self, block: Block, out: Tensor) -> None:
        if self._gemms is None:
            linear_into(out, self.hidden[block.rows], *self._layer(block))
        else:
            self._gemms.logits(*self._forward_inputs(block), out)

    def partials(
        self, block: Block, vocab_start: int, transform: Transform, all_extras: bool
    ) -> Tensor | None:
        """The `TokenPartial`s `[parts, rows]` of the logits, or None if those must be stored."""
        options = {"capped": transform.softcap is not None, "all_extras": all_extras}
        where = self.weight.device, self.weight.dtype, *self.hidden.shape
        if self._gemms is None or (kernel := _find("partials", *where, **options)) is None:
            return None
        inputs, target = self._forward_inputs(block), self.target[block.rows]
        parts = ceil_div(len(inputs[1]), PARTIAL_CLASSES)
        out = target.new_empty(parts, len(target), PARTIAL_WORDS, dtype=torch.float32)
        kernel(*inputs, target, vocab_start + block.classes.start, *transform, out)
        return out

    def add_hidden_grad(self, block: Block, gradient: Tensor, total: Tensor) -> None:
        """`total` is FP32 `[tokens, width]`, in the tokens' order."""
        (rows, classes), weight = block, self.weight[block.classes]
        if self._gemms is None:
            most = len(self.hidden) * len(weight)
            multiply_into(total[rows], gradient, weight, classes.start > 0, most_widened=most)
            return
        if rows.start == classes.start == 0:
            total.zero_()
        counting = self._counted, rows.start
        self._gemms.hidden_grad(gradient, weight, *counting, self._tokens[rows], total)

    def add_weight_grad(self, block: Block, gradient: Tensor, total: Tensor) -> None:
        """`total` is FP32, and has the block's classes."""
        hidden, first = self.hidden[block.rows], block.rows.start
        if self._gemms is None:
            multiply_into(total, gradient.t(), hidden, add=first > 0)
        else:
            self._gemms.weight_grad(gradient, hidden, self._counted, first, None, first > 0, total)

    def write_weight_grad(self, gradient: Tensor, factor: Tensor, out: Tensor) -> None:
        """Of every row at once, times `factor` and then rounded. Only where it `skips_ignored`."""
        assert self._gemms is not None
        self._gemms.weight_grad(gradient, self.hidden, self._counted, 0, factor, False, out)

    def _layer(self, block: Block) -> tuple[Tensor, Tensor | None]:
        return self.weight[block.classes], None if self.bias is None else self.bias[block.classes]

    def _forward_inputs(self, block: Block) -> tuple[Any, ...]:
        weight, bias = self._layer(block)
        return self.hidden[block.rows], weight, self._counted, block.rows.start, bias


def _find_gemms(
    device: torch.device, dtype: torch.dtype, tokens: int, width: int, classes: int
) -> _Gemms | None:
    if device.type != "cuda" or 0 in (tokens, width, classes) or width % 8 or classes % 8:
        return None
    found = [_find(form, device, dtype, tokens, width) for form in _Gemms._fields]
    return None if None in found else _Gemms(*found)  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _find(
    form: str, device: torch.device, dtype: torch.dtype, tokens: int, width: int, **options: bool
) -> Binding | None:
    found = find(f"head_gemm.{form}", device, tokens, rows=width, dtype=FLOATS[dtype], **options)
    return found and found[1]
