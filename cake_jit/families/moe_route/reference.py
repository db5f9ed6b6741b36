"""Routing. Scores have a tolerance, so a choice between two within rounding may go either way."""

import torch
from torch import Tensor

__all__ = ["moe_route"]


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Float64 logits give float64 weights."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    keys = scores if bias is None else scores + bias
    if top_groups < groups:
        grouped = keys.unflatten(-1, (groups, -1))
        group_scores = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        is_excluded = _best_first(group_scores).argsort(-1)[..., None] >= top_groups
        keys = grouped.masked_fill(is_excluded, -torch.inf).flatten(-2)
    elif bias is None:
        keys = logits
    ids = _best_first(keys)[..., :top_k]
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale, ids.int()


def _best_first(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
