"""GroupNorm in plain PyTorch."""

import math

from torch import Tensor

__all__ = ["group_norm"]


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Computed in float64, and rounded once."""
    grouped = by_group(x, groups)
    centered = grouped - grouped.mean(-1, keepdim=True)
    result = (centered * (centered.square().mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    by_channel = (x.shape[1], *[1] * (x.dim() - 2))
    if weight is not None:
        result = result * weight.view(by_channel)
    if bias is not None:
        result = result + bias.view(by_channel)
    return result.to(x.dtype)


def by_group(x: Tensor, groups: int) -> Tensor:
    """As float64 `[samples, groups, values]`."""
    return x.double().reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
