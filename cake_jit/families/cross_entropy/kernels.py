"""The family's forms, on a matrix of logits and their targets."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.families.cross_entropy.call import Settings
from cake_jit.jit.load import Binding
from cake_jit.ops.arguments import FLOATS, refuse_shape
from cake_jit.ops.vocabulary import (
    all_gather,
    check_targets,
    group_named,
    vocabulary_of,
)
from cake_jit.routing.dispatch import load


class Finished(NamedTuple):
    loss: Tensor
    softmax: Tensor  # each row's maximum and sum
    totals: Tensor  # the loss's divisor, and the size of the vocabulary


def new_finished(target: Tensor, reduction: str) -> Finished:
    shapes = [target.shape if reduction == "none" else (), (target.numel(), 2), (2,)]
    return Finished(*(target.new_empty(shape, dtype=torch.float32) for shape in shapes))


def upstream(grad: Tensor) -> Tensor:
    """As the kernels take it: one value for all rows, or one for each."""
    return (grad.flatten() if grad.dim() else grad).resolve_neg().contiguous()


def rescale(gradient: Tensor, grad: Tensor, mask: Tensor | None) -> None:
    """For another loss: multiplies the rows that `mask` counts by `grad`, unless that is 1."""
    target = gradient.new_ones(len(gradient), dtype=torch.int64) if mask is None else mask.long()
    settings = Settings(0, "sum", 0.0, 1.0, None, 0.0, None, 0)
    Kernels(settings, target, None).rescale(gradient, upstream(grad))


class Kernels:
    def __init__(self, settings: Settings, target: Tensor, class_weights: Tensor | None) -> None:
        if target.dim() != 1 or not target.is_contiguous() or target.is_neg():
            target = target.resolve_neg().contiguous().view(-1)
        self._settings, self._target = settings, target
        shaping = (
            settings.logit_scale,
            settings.softcap,
            settings.label_smoothing,
            settings.z_loss,
        )
        self._unweighted = (target, settings.ignore_index, settings.vocab_start, *shaping)
        self._first: tuple[object, ...] = self._unweighted
        self._class_weights, self._is_weighted = class_weights, class_weights is not None
        if class_weights is not None:
            mean = class_weights.mean() if settings.label_smoothing else None
            self._first += (class_weights.resolve_neg().contiguous(), mean)
        if target.is_cpu:
            torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread

    def new_stats(self) -> Tensor:
        """A shard's have a last row that says where it lies."""
        rows = len(self._target) + (self._settings.group is not None)
        return self._target.new_empty(rows, 4, dtype=torch.float32)

    def stats(self, logits: Tensor, stats: Tensor) -> None:
        self._of("stats", logits)(*self._first, logits, stats)

    def fused(
        self, logits: Tensor, totals: Tensor | None, upstream: Tensor | None, stats: Tensor
    ) -> None:
        self._of("fused", logits)(*self._first, logits, totals, upstream, stats, logits)

    def grad(
        self, logits: Tensor, softmax: Tensor, totals: Tensor, upstream: Tensor, out: Tensor
    ) -> None:
        self._of("grad", logits)(*self._first, logits, softmax, totals, upstream, out)

    def rescale(self, gradient: Tensor, upstream: Tensor) -> None:
        binding = _binding(
            "rescale", gradient.device, *gradient.shape, dtype=FLOATS[gradient.dtype]
        )
        binding(*self._unweighted, gradient, upstream, gradient)

    def count(self, totals: Tensor) -> None:
        finish = _binding("finish", totals.device, None, 0, weighted=self._is_weighted)
        finish(*self._first, None, 0, self._settings.reduction, None, totals, None)

    def finish(self, stats: Tensor, width: int, into: Finished) -> None:
        """Makes the one collective, if the vocabulary is split."""
        if self._settings.group is not None:
            stats = self._gathered(stats, width, group_named(self._settings.group))
        loss = into.loss.view(-1) if self._settings.reduction == "none" else into.loss
        arguments = (stats, width, self._settings.reduction, into.softmax, into.totals, loss)
        finish = _binding("finish", stats.device, None, 0, weighted=self._is_weighted)
        finish(*self._first, *arguments)

    def _gathered(self, shard: Tensor, width: int, group: torch.distributed.ProcessGroup) -> Tensor:
        """Every rank's statistics, each followed by the `Shard` of problem.h."""
        weights, start = self._class_weights, self._settings.vocab_start
        if weights is not None and self._settings.label_smoothing:
            shard[-1, 3] = weights[start : start + width].mean()
        stats = all_gather(shard, group)
        if stats.is_cpu and len(self._target):
            starts, widths = stats[:, -1].view(torch.int64), stats[:, -1].view(torch.int32)
            vocabulary = vocabulary_of(
                zip(starts[:, 0].tolist(), widths[:, 2].tolist(), strict=True)
            )
            if weights is not None and len(weights) != vocabulary:
                raise refuse_shape("class_weights", weights, f"shape [{vocabulary}]")
            self.check_targets(vocabulary)
        return stats

    def check_targets(self, vocabulary: int) -> None:
        check_targets(self._target, vocabulary, self._settings.ignore_index)

    def _of(self, form: str, logits: Tensor) -> Binding:
        dtype, capped = FLOATS[logits.dtype], self._settings.softcap is not None
        return _binding(
            form,
            logits.device,
            *logits.shape,
            dtype=dtype,
            capped=capped,
            weighted=self._is_weighted,
        )


@functools.lru_cache(4096)
def _binding(
    form: str, device: torch.device, rows: int | None, width: int, **options: str | bool
) -> Binding:
    return load(f"cross_entropy.{form}", device, width, rows=rows, **options)
