"""The softmax family in plain PyTorch. Each function computes in float64 and rounds once."""

import math

import torch
from torch import Tensor

__all__ = ["log_softmax", "multi_token_attention", "softmax", "sparsemax"]


def softmax(x: Tensor, dim: int = -1, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    z = masked(x.double() * scale, causal, -math.inf)
    return masked(z.softmax(dim), causal, 0).to(x.dtype)


def log_softmax(x: Tensor, dim: int = -1, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    z = masked(x.double() * scale, causal, -math.inf)
    return masked(z.log_softmax(dim), causal, -math.inf).to(x.dtype)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    return sorted_sparsemax(x.double().movedim(dim, -1)).movedim(-1, dim).to(x.dtype)


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """The probabilities are rounded too."""
    probabilities = (sparsemax if sparse else softmax)(masked(scores, True, -math.inf)).double()
    bias = None if bias is None else bias.double()
    mixed = torch.conv2d(probabilities, weight.double(), bias, padding="same", groups=groups)
    return mixed.tril().to(scores.dtype)


def masked(x: Tensor, causal: bool, fill: float) -> Tensor:
    if not causal:
        return x
    queries, keys = x.shape[-2:]
    future = torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(keys - queries + 1)
    return x.masked_fill(future, fill)


def sorted_sparsemax(x: Tensor) -> Tensor:
    """Along the last dimension. The threshold is the largest that any k best values give."""
    if x.shape[-1] == 0:
        return x.clone()
    z = x - x.detach().amax(-1, keepdim=True)
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    thresholds = (z.sort(descending=True).values.cumsum(-1) - 1) / counts
    return (z - thresholds.max(-1, keepdim=True).values).relu()
