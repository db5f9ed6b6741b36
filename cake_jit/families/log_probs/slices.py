"""A head's classes a slice at a time: each one's logits, or its partial for every token."""

from collections.abc import Iterator

from torch import Tensor

from cake_jit.families.head_gemm.head import PARTIAL_CLASSES, PARTIAL_WORDS, Block, Head, Transform
from cake_jit.families.log_probs.call import Settings
from cake_jit.families.log_probs.kernels import Kernels
from cake_jit.formats import ceil_div
from cake_jit.ops.gemm import padded

# What a slice may take: of logits, or of the partials that a GEMM's epilogue writes in their place.
SLICE_BYTES, PARTIALS_BYTES = 256 << 20, 28 << 20
_MOST_SLICES = 32  # since each has a partial for every token, and adds to all of hidden's gradient


def _split(classes: int, count: int) -> list[slice]:
    """About `count` even slices, of whole tiles."""
    tiles = ceil_div(classes, min(max(count, 1), _MOST_SLICES) * PARTIAL_CLASSES)
    size = max(tiles, 1) * PARTIAL_CLASSES
    return [slice(first, min(first + size, classes)) for first in range(0, classes, size)]


def _slices_of(head: Head) -> list[slice]:
    logits_bytes = len(head.hidden) * len(head.weight) * head.weight.element_size()
    return _split(len(head.weight), ceil_div(logits_bytes, SLICE_BYTES))


def buffered(head: Head) -> Iterator[tuple[slice, Tensor]]:
    """Each slice with room for its logits, which the next one reuses."""
    slices = _slices_of(head)
    buffer = head.hidden.new_empty(len(head.hidden), padded(slices[0].stop if slices else 0))
    for classes in slices:
        yield classes, buffer[:, : classes.stop - classes.start]


def partials_from_logits(head: Head, settings: Settings, kept: Tensor | None) -> Tensor:
    """`[slices, rows, PARTIAL_WORDS]`. The logits are left in `kept`, if there is one."""
    kernels, slices = Kernels(settings, head.target), _slices_of(head)
    partials = kernels.new_partials(len(slices))
    pieces = buffered(head) if kept is None else ((each, kept[:, each]) for each in slices)
    for part, (classes, logits) in enumerate(pieces):
        head.logits(Block(classes=classes), logits)
        kernels.stats(logits, partials[part], classes.start)
    return partials


def partials_from_epilogue(head: Head, settings: Settings) -> Tensor | None:
    """The same with no logit stored, where the head has such a GEMM."""
    if not head.skips_ignored:
        return None
    tiles_bytes = len(head.hidden) * ceil_div(len(head.weight), PARTIAL_CLASSES) * PARTIAL_WORDS * 4
    slices = _split(len(head.weight), ceil_div(tiles_bytes, PARTIALS_BYTES))
    transform = Transform(settings.logit_scale, settings.softcap, settings.temperature)
    kernels, start = Kernels(settings, head.target), int(settings.vocab_start)
    partials = kernels.new_partials(len(slices))
    for part, classes in enumerate(slices):
        of_tiles = head.partials(Block(classes=classes), start, transform, settings.all_extras)
        if of_tiles is None:
            return None
        kernels.merge(of_tiles, classes.stop - classes.start, partials[part])
        del of_tiles  # before the next are allocated
    return partials
