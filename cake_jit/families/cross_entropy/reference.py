"""Cross-entropy in float64, with PyTorch's autograd. The kernels match it within a tolerance."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

__all__ = ["cross_entropy", "linear_cross_entropy"]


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
) -> Tensor:
    z = logits.double().reshape(-1, logits.shape[-1]) * logit_scale
    targets = target.long().flatten()
    z = z if softcap is None else softcap * (z / softcap).tanh()
    weights = None if class_weights is None else class_weights.double()
    losses = F.cross_entropy(
        z,
        targets,
        weights,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    counted = targets != ignore_index
    counts = counted if weights is None else weights[targets.where(counted, 0)] * counted
    if z_loss:
        losses = losses + (z_loss * counts * z.logsumexp(1).square()).where(counted, 0)
    if reduction == "none":
        return losses.view(target.shape)
    return losses[counted].sum() / counts.sum() if reduction == "mean" else losses.sum()


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **keywords: Any
) -> Tensor:
    logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    return cross_entropy(logits, target, **keywords)
