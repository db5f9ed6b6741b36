"""The rows' statistics from the epilogue of the head's GEMM, which stores no logit."""

import torch
from torch import Tensor

from cake_jit.families.cross_entropy.call import Settings
from cake_jit.families.head_gemm.head import Head
from cake_jit.families.log_probs import call as log_probs
from cake_jit.families.log_probs.kernels import Kernels
from cake_jit.families.log_probs.slices import partials_from_epilogue

_LOWEST = torch.finfo(torch.float32).min


def try_stats(head: Head, settings: Settings, stats: Tensor) -> bool:
    """Writes what `Kernels.stats` would, or returns False if that takes the logits.

    Label smoothing does, since it may have to read a row twice.
    """
    if settings.label_smoothing:
        return False
    theirs = log_probs.Settings(
        extras=[False] * len(log_probs.EXTRAS),
        temperature=1.0,
        logit_scale=settings.logit_scale,
        softcap=settings.softcap,
        ignore_index=settings.ignore_index,
        group=None,
        vocab_start=settings.vocab_start,
    )
    if (partials := partials_from_epilogue(head, theirs)) is None:
        return False
    rows, classes, start = len(head.target), len(head.weight), int(settings.vocab_start)
    merged = partials.new_empty(partials.shape[1:])
    Kernels(theirs, head.target).merge(partials, classes, merged)

    # A `TokenPartial` holds logits before their last factor, and sums only the target's rivals.
    scale = settings.softcap or settings.logit_scale
    largest, own, rivals = merged[:, :3].unbind(1)
    has_target = (head.target >= start) & (head.target < start + classes)
    exp_sum = rivals + ((own - largest) * scale).exp().where(has_target, 0)
    columns = [(largest * scale).clamp(min=_LOWEST), exp_sum, own * scale, torch.zeros_like(own)]
    torch.stack(columns, dim=1, out=stats[:rows])
    if settings.group is not None:  # the `Shard` of problem.h
        stats[rows].view(torch.int64)[0].fill_(start)
        stats[rows].view(torch.int64)[1].fill_(classes)
    return True
