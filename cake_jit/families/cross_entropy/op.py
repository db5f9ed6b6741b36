"""Cross-entropy over the last dimension: of logits, or of the last projection's input."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.families.cross_entropy import from_logits, linear
from cake_jit.families.cross_entropy.call import (
    checked_class_weights,
    checked_settings,
)
from cake_jit.ops.arguments import (
    any_requires_grad,
    autocast,
    expect_flags,
    expect_like,
    expect_rows,
)
from cake_jit.ops.vocabulary import checked_target


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weights: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace: bool = False,
    group: Any = None,
    vocab_start: int | None = None,
) -> Tensor:
    """The loss as float32, with a gradient for `logits`.

    Args:
        logits: BF16, FP16 or FP32 `[..., classes]`.
        target: int64 or int32 `[...]`. One that is out of range raises `ValueError` on the CPU. On
            a GPU it makes the loss and its row's gradient NaN.
        class_weights: `[classes]`, as `weight` in PyTorch: the mean divides by the sum of the
            targets' weights. With `group`, those of the whole vocabulary.
        ignore_index: Rows with this target have no loss and no gradient.
        reduction: `"mean"` over the rows that are not ignored, `"sum"` or `"none"`.
        label_smoothing: As in PyTorch.
        logit_scale: Multiplies the logits first.
        softcap: Then makes them softcap * tanh(logit / softcap).
        z_loss: Adds this times the square of each row's log-sum-exp, times its target's weight.
        inplace: Lets the gradient replace `logits`, from this call on. Backward can then run once.
        group: The process group over which the classes are split, in the order of its ranks.
        vocab_start: This rank's first class. By default, that of shards of equal width.
    """
    expect_rows("logits", logits)
    expect_flags(inplace=inplace)
    shaping = (ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    settings = checked_settings(*shaping, group, vocab_start, logits.shape[-1])
    target = checked_target(target, logits)
    class_weights = checked_class_weights(class_weights, settings, logits.shape[-1], logits.device)
    if inplace and from_logits.can_overwrite(logits, target, class_weights):
        loss: Tensor = from_logits.InPlace.apply(logits, target, settings, class_weights)  # type: ignore[no-untyped-call]
    else:
        loss = from_logits.LOSS(logits, target, settings, class_weights)[0]
    return loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weights: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: Any = None,
    vocab_start: int | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, without ever holding all the logits.

    `hidden` is `[..., width]` and `weight` is `[classes, width]`. With `group`, `weight` and `bias`
    are this rank's shard, every rank has the same `hidden`, and backward adds up its gradient.
    """
    hidden, weight, bias = autocast((hidden, weight, bias))
    expect_rows("hidden", hidden)
    expect_rows("weight", weight)
    expect_like("weight", weight, hidden, (weight.shape[0], hidden.shape[-1]))
    if bias is not None:
        expect_like("bias", bias, hidden, weight.shape[:1])
    shaping = (ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    settings = checked_settings(*shaping, group, vocab_start, weight.shape[0])
    early = reduction != "none" and group is None
    needs = [early and any_requires_grad(each) for each in (hidden, weight, bias)]
    target = checked_target(target, hidden)
    class_weights = checked_class_weights(class_weights, settings, weight.shape[0], hidden.device)
    largest = None
    if class_weights is not None and hidden.dtype == torch.float16 and len(class_weights):
        # The logits' gradient is FP16 too, and has room for weights of at most 1.
        largest = class_weights.abs().amax().clamp(min=1e-30)
        class_weights = class_weights / largest
    sums = linear.sums_for(needs, hidden)
    loss: Tensor = linear.LOSS(hidden, weight, bias, target, sums, settings, class_weights)[0]
    return loss if largest is None or reduction == "mean" else loss * largest
