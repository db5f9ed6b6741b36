"""Neighborhood attention in plain PyTorch."""

import torch
from torch import Tensor

__all__ = ["neighborhood_attention"]


def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int, dilation: int = 1, scale: float | None = None
) -> Tensor:
    """Computes in float64, one diagonal of the band at a time, and rounds once."""
    dtype, (length, width) = q.dtype, q.shape[-2:]
    q, k, v = q.double(), k.double(), v.double()
    radius = min(window // 2, max(length - 1, 0) // dilation)
    offsets = [d * dilation for d in range(-radius, radius + 1)]
    keys = torch.arange(length, device=q.device)[:, None] + torch.tensor(offsets, device=q.device)
    exists = (keys >= 0) & (keys < length)
    diagonals = keys.where(exists, keys[:, radius, None]).unbind(1)

    scores = torch.stack([(q * k[..., each, :]).sum(-1) for each in diagonals], -1)
    scores = scores * (width**-0.5 if scale is None else scale)
    probabilities = scores.masked_fill(~exists, -torch.inf).softmax(-1)
    terms = (probabilities[..., i, None] * v[..., each, :] for i, each in enumerate(diagonals))
    return sum(terms, torch.zeros_like(v)).to(dtype)
