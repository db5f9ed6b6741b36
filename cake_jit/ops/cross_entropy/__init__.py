"""Cross-entropy over the last dimension: of logits, or of the last projection's input."""

from typing import Any

from torch import Tensor

from cake_jit.ops.arguments import (
    FLOATS,
    any_requires_grad,
    autocast,
    expect_flags,
    expect_like,
    expect_supported_device,
    expect_tensor,
    refuse_shape,
)
from cake_jit.ops.cross_entropy import of_hidden, of_logits
from cake_jit.ops.cross_entropy.call import checked_settings, checked_target
from cake_jit.ops.derivatives import refuse_tangents
from cake_jit.ops.library import is_direct


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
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
        ignore_index: Rows with this target have no loss and no gradient.
        reduction: `"mean"` over the rows that are not ignored, `"sum"` or `"none"`.
        label_smoothing: As in PyTorch.
        logit_scale: Multiplies the logits first.
        softcap: Then makes them softcap * tanh(logit / softcap).
        z_loss: Adds this times the square of each row's log-sum-exp.
        inplace: Lets the gradient replace `logits`, from this call on. Backward can then run once.
        group: The process group over which the classes are split, in the order of its ranks.
        vocab_start: This rank's first class. By default, that of shards of equal width.
    """
    _expect_rows("logits", logits)
    expect_flags(inplace=inplace)
    refuse_tangents("cross_entropy", logits)
    shaping = (ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    settings = checked_settings(*shaping, group, vocab_start, logits.shape[-1])
    target, training = checked_target(target, logits), any_requires_grad(logits)
    loss: Tensor
    # The profiler must not change what is measured, so it does not turn `inplace` off.
    if not is_direct((logits, target), hide_from_profiler=inplace and training):
        loss = of_logits.FORWARD_OP(logits, target, *settings)[0]
    elif training:
        loss = of_logits.CrossEntropy.apply(logits, target, settings, bool(inplace))  # type: ignore[no-untyped-call]
    else:
        loss = of_logits.forward(logits, target, settings).loss
    return loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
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
    _expect_rows("hidden", hidden)
    _expect_rows("weight", weight)
    expect_like("weight", weight, hidden, (weight.shape[0], hidden.shape[-1]))
    if bias is not None:
        expect_like("bias", bias, hidden, weight.shape[:1])
    shaping = (ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    settings = checked_settings(*shaping, group, vocab_start, weight.shape[0])
    refuse_tangents("linear_cross_entropy", hidden, weight, bias)
    early = reduction != "none" and group is None
    needs = [early and any_requires_grad(each) for each in (hidden, weight, bias)]
    target = checked_target(target, hidden)
    loss: Tensor = of_hidden.FORWARD_OP(
        hidden, weight, bias, target, of_hidden.sums_for(needs, hidden), *settings
    )[0]
    return loss


def _expect_rows(name: str, tensor: Tensor) -> None:
    expect_supported_device(name, expect_tensor(name, tensor, *FLOATS))
    if tensor.dim() < 1:
        raise refuse_shape(name, tensor, "at least 1 dimension")
