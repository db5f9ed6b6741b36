"""Log-probabilities in float64, with PyTorch's autograd. The kernels match within a tolerance."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.families.log_probs.call import TokenStats

__all__ = ["linear_log_probs", "token_log_probs"]


def token_log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    extras: Sequence[str] = (),
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenStats:
    counted = target != ignore_index
    z = logits.double().where(counted[..., None], 0) * logit_scale
    z = (z if softcap is None else softcap * (z / softcap).tanh()) / temperature
    log_p = _log_softmax(z)
    p = log_p.exp()
    values = {
        "log_probs": log_p.gather(-1, target.long().where(counted, 0)[..., None])[..., 0],
        "entropy": -(p * log_p.where(p > 0, 0)).sum(-1),
        "mean_logits": z.detach().mean(-1),
        "log_sum_sq_probs": (2 * log_p.detach()).logsumexp(-1),
    }
    values = {name: each.where(counted, 0) for name, each in values.items()}
    values["predicted"] = logits.argmax(-1).where(counted, ignore_index)
    return TokenStats(**{name: values[name] for name in ("log_probs", *extras)})


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    recompute: bool = False,
    **keywords: Any,
) -> TokenStats:
    logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    return token_log_probs(logits, target, **keywords)


def _log_softmax(z: Tensor) -> Tensor:
    """With the maximum's term left out of the sum, which would round away what is near zero."""
    largest, where = z.max(-1, keepdim=True)
    is_largest = torch.zeros_like(z, dtype=torch.bool).scatter_(-1, where, True)
    distance = (z - largest).masked_fill(is_largest, 0)
    return distance - distance.exp().masked_fill(is_largest, 0).sum(-1, keepdim=True).log1p()
