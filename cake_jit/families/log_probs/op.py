"""Each token's log-probability: from logits, or from the last projection's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.log_probs import from_logits, linear
from cake_jit.families.log_probs.call import TokenStats, checked_settings, stats_in
from cake_jit.ops.arguments import autocast, expect_flags, expect_like, expect_rows
from cake_jit.ops.vocabulary import checked_target

__all__ = ["TokenStats", "linear_log_probs", "token_log_probs"]


def token_log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    extras: Sequence[str] = (),
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    group: Any = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """The log-softmax at each target as float32, with a gradient for `logits`.

    Args:
        logits: BF16, FP16 or FP32 `[..., classes]`.
        target: int64 or int32 `[...]`. One that is out of range raises `ValueError` on the CPU. On
            a GPU it makes its row's log-probability and gradient NaN.
        extras: The names of the other fields of `TokenStats` to compute.
        temperature: Divides the logits last.
        logit_scale: Multiplies them first.
        softcap: Between the two, makes them softcap * tanh(logit / softcap).
        ignore_index: Rows with this target give 0, predict `ignore_index` and have no gradient.
        group: The process group over which the classes are split, in the order of its ranks.
        vocab_start: This rank's first class. By default, that of shards of equal width.
    """
    expect_rows("logits", logits)
    shaping = (extras, temperature, logit_scale, softcap, ignore_index)
    settings = checked_settings(*shaping, group, vocab_start, logits.shape[-1])
    return stats_in(from_logits.OP(logits, checked_target(target, logits), settings), settings)


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    extras: Sequence[str] = (),
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    group: Any = None,
    vocab_start: int | None = None,
    recompute: bool = False,
) -> TokenStats:
    """`token_log_probs(F.linear(hidden, weight, bias), target)`, a slice of the classes at a time.

    `hidden` is `[..., width]` and `weight` is `[classes, width]`. `weight` and `bias` have the
    dtype of `hidden`, or both float32. With `group` they are this rank's shard, every rank has the
    same `hidden`, and backward adds up its gradient.

    Where `weight` is trained and the logits are no larger than it would be in FP32, they are kept
    for backward, which saves a GEMM. `recompute` keeps none, for the least memory.
    """
    expect_flags(recompute=recompute)
    hidden, weight, bias = autocast((hidden, weight, bias))
    expect_rows("hidden", hidden)
    expect_rows("weight", weight)
    expect_like("weight", weight, hidden, (weight.shape[0], hidden.shape[-1]), torch.float32)
    if bias is not None:
        expect_like("bias", bias, weight, weight.shape[:1])
    shaping = (extras, temperature, logit_scale, softcap, ignore_index)
    settings = checked_settings(*shaping, group, vocab_start, weight.shape[0])
    keeps = not recompute and linear.keeps_logits(hidden, weight)
    results = linear.OP(hidden, weight, bias, checked_target(target, hidden), keeps, settings)
    return stats_in(results, settings)
