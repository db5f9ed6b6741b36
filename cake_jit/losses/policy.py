"""GRPO and its variants."""

import torch
from torch import Tensor

from cake_jit.losses import checks
from cake_jit.scalars import as_number

_SAPO_TAUS = 1.0, 1.05  # as in its paper


def grpo(
    log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    old_log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    kind: str = "grpo",
    importance_sampling: str = "token",
    clip: tuple[float, float] = (0.8, 1.2),
    beta: float = 0.0,
    num_tokens: Tensor | float | None = None,
) -> Tensor:
    """Group relative policy optimization, or the variant that TRL's `loss_type` calls `kind`.

    Args:
        advantages: `[batch]`, or one for each token.
        old_log_probs: Those of the policy that sampled. By default, `log_probs`.
        ref_log_probs: The reference model's, which `beta` needs.
        importance_sampling: `"token"`, or `"sequence"` for the geometric mean of the ratios (GSPO).
        clip: The least and the greatest ratio. `"cispo"` uses only the greatest.
        beta: The weight of the KL divergence from the reference.
        num_tokens: Divides the sum over all tokens, in place of the average that `kind` takes.
    """
    log_probs, mask = checks.tokens(log_probs, mask)
    checks.expect_choice("kind", kind, ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo"))
    checks.expect_choice("importance_sampling", importance_sampling, ("token", "sequence"))
    checks.expect_beside("advantages", advantages, mask, checks.FLOATS, mask.shape[:1], mask.shape)
    advantages = torch.where(mask, advantages if advantages.dim() == 2 else advantages[:, None], 0)
    low, high = _bounds(clip)

    old = log_probs if old_log_probs is None else old_log_probs
    log_ratios = token_log_ratios = log_probs - checks.constant("old_log_probs", old, mask)
    if importance_sampling == "sequence":
        log_ratios = (log_ratios.sum(-1) / checks.lengths(mask))[:, None]
    ratios = log_ratios.exp()
    if kind == "cispo":
        losses = -ratios.detach().clamp(max=high) * advantages * log_probs
    elif kind == "sapo":
        tau = torch.where(advantages > 0, *_SAPO_TAUS)
        losses = -torch.sigmoid(tau * (ratios - 1)) * 4 / tau * advantages
    else:
        losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
    if checks.not_negative("beta", beta) > 0:
        gaps = checks.constant("ref_log_probs", ref_log_probs, mask) - log_probs
        losses = losses + beta * (torch.expm1(gaps) - gaps) * token_log_ratios.exp()

    if isinstance(num_tokens, Tensor):
        return losses.sum() / checks.scalar("num_tokens", num_tokens, mask).clamp(min=1)
    if num_tokens is not None:
        return losses.sum() / checks.positive("num_tokens", num_tokens)
    if kind in ("grpo", "sapo"):
        return (losses.sum(-1) / checks.lengths(mask)).mean()
    if kind in ("dapo", "cispo"):
        return losses.sum() / mask.sum().clamp(min=1)
    return losses.mean() if kind == "dr_grpo" else losses.sum(-1).mean()


def _bounds(clip: object) -> tuple[float, float]:
    if not isinstance(clip, tuple | list) or len(clip) != 2:
        raise TypeError(f"clip must be a pair of numbers, got {clip!r}")
    low, high = (as_number("clip", each) for each in clip)
    if not 0 <= low <= 1 <= high:
        raise ValueError(f"clip must be two ratios around 1, such as (0.8, 1.2), got {clip}")
    return low, high
