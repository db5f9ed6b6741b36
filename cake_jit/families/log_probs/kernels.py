"""The family's forms, for some rows and their targets."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.families.head_gemm.head import PARTIAL_WORDS
from cake_jit.families.log_probs.call import Settings, stats_in
from cake_jit.jit.load import Binding
from cake_jit.ops import vocabulary
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.dispatch import load


class Upstream(NamedTuple):
    """The results' gradients as the kernel takes them: dense vectors, or None for zero."""

    log_probs: Tensor | None
    entropy: Tensor | None

    @classmethod
    def of(cls, log_probs: Tensor | None, entropy: Tensor | None) -> "Upstream":
        return cls(log_probs, entropy).map(_vector)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Upstream":
        return Upstream(*(None if each is None else function(each) for each in self))


class Kernels:
    """`first_col` is where some logits start among this rank's classes."""

    def __init__(self, settings: Settings, target: Tensor) -> None:
        self._settings, self._target = settings, _vector(target)
        if target.is_cpu:
            torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread

    def new_partials(self, parts: int) -> Tensor:
        shape = (parts, len(self._target), PARTIAL_WORDS)
        return self._target.new_empty(shape, dtype=torch.float32)

    def stats(self, logits: Tensor, partials: Tensor, first_col: int = 0) -> None:
        """Writes one part's `[rows, 8]`, but for the ignored rows."""
        binding = self._for_logits("stats", logits, all_extras=self._settings.all_extras)
        binding(*self._first_arguments(first_col), logits, partials)

    def merge(self, partials: Tensor, classes: int, merged: Tensor) -> None:
        """From `[parts, rows, 8]` to one part. A further row of `merged` gets this rank's shard."""
        _binding("finish", partials.device)(*self._first_arguments(), partials, classes, merged)

    def finish(self, partials: Tensor, classes: int, results: Sequence[Tensor]) -> None:
        """From the partials of this rank's `classes` to `new_results`, with the one collective."""
        if not len(self._target):
            return
        group = self._settings.group
        if group is not None:
            own = partials.new_empty(len(self._target) + 1, PARTIAL_WORDS)
            self.merge(partials, classes, own)
            partials = vocabulary.all_gather(own, vocabulary.group_named(group))
        if partials.is_cpu:
            whole = classes if group is None else _vocabulary_in(partials)
            vocabulary.check_targets(self._target, whole, self._settings.ignore_index)
        stats = [
            each if each is None else each.view(-1) for each in stats_in(results, self._settings)
        ]
        inputs = (partials, classes if group is None else None)
        _binding("finish", partials.device)(*self._first_arguments(), *inputs, results[0], *stats)

    def grad(
        self, logits: Tensor, softmax: Tensor, upstream: Upstream, out: Tensor, first_col: int = 0
    ) -> None:
        """`out` may be `logits`."""
        binding = self._for_logits("grad", logits)
        binding(*self._first_arguments(first_col), logits, softmax, *upstream, out)

    def _first_arguments(self, first_col: int = 0) -> tuple[object, ...]:
        settings = self._settings
        transform = (settings.logit_scale, settings.softcap, settings.temperature)
        return (self._target, settings.ignore_index, settings.vocab_start + first_col, *transform)

    def _for_logits(self, form: str, logits: Tensor, **options: bool) -> Binding:
        dtype, capped = FLOATS[logits.dtype], self._settings.softcap is not None
        return _binding(form, logits.device, *logits.shape, dtype=dtype, capped=capped, **options)


def _vector(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous().view(-1)


def _vocabulary_in(gathered: Tensor) -> int:
    """Each rank's last row is a `Shard` of problem.h."""
    return vocabulary.vocabulary_of(gathered[:, -1].view(torch.int64)[:, :2].tolist())


@functools.lru_cache(4096)
def _binding(
    form: str, device: torch.device, rows: int | None = None, width: int = 0, **options: str | bool
) -> Binding:
    return load(f"log_probs.{form}", device, width, rows=rows, **options)
