"""The loss's settings, and the checks that name a bad argument."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.ops.arguments import (
    FLOATS,
    any_requires_grad,
    expect_device,
    expect_number,
    expect_tensor,
    refuse_shape,
)
from cake_jit.ops.vocabulary import checked_shard, expect_integer

REDUCTIONS = ("mean", "sum", "none")


class Settings(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    group: str | None  # its name, which an op can take
    vocab_start: int | torch.SymInt


def checked_settings(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    group: Any,
    vocab_start: int | None,
    width: int,
) -> Settings:
    ignore_index = expect_integer("ignore_index", ignore_index, -(2**63))
    if reduction not in REDUCTIONS:
        raise ValueError(unknown("reduction", reduction, REDUCTIONS, list_all=True))
    label_smoothing = expect_number("label_smoothing", label_smoothing, 0, 1)
    logit_scale = expect_number("logit_scale", logit_scale, 1e-30, 1e30)
    z_loss = expect_number("z_loss", z_loss, 0, 1e30)
    if softcap is not None:
        softcap = expect_number("softcap", softcap, 1e-30, 1e30)
    shaping = (ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    return Settings(*shaping, *checked_shard(group, vocab_start, width))


def checked_class_weights(
    weights: Tensor | None, settings: Settings, width: int, device: torch.device
) -> Tensor | None:
    """`width` is the number of classes on this rank. Returns float32."""
    if weights is None:
        return None
    expect_tensor("class_weights", weights, *FLOATS)
    expect_device("class_weights", weights, device)
    if settings.group is None and weights.shape != (width,):
        raise refuse_shape("class_weights", weights, f"shape [{width}]")
    if weights.dim() != 1 or weights.shape[0] < settings.vocab_start + width:
        raise refuse_shape("class_weights", weights, "one value for each class of every rank")
    if any_requires_grad(weights):
        raise ValueError("class_weights must not require a gradient; detach it")
    return weights.float()
