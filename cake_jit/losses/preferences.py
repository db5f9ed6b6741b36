"""Losses over chosen and rejected sequences."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cake_jit.losses import checks
from cake_jit.ops import arguments as check

_DISCOPOP_TAU = 0.05  # as in its paper
_CERTAIN = 1e-30  # a log-probability of 0 would have infinite odds


def dpo(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    mask: Tensor,
    *,
    kind: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    nll_weight: float = 0.0,
) -> Tensor:
    """Direct preference optimization, or the variant that TRL's `loss_type` calls `kind`.

    Args:
        ref_log_probs: The reference model's, for each token or summed to `[batch]`.
        label_smoothing: The probability that a pair's order is wrong.
        nll_weight: Adds this times the mean cross-entropy of the chosen tokens.
    """
    log_probs, mask = _pairs(log_probs, mask)
    checks.expect_choice("kind", kind, _PAIR_LOSSES)
    beta, flip = checks.positive("beta", beta), _smoothing(label_smoothing, kind)
    policy, ref = log_probs.sum(-1), _reference_sums(ref_log_probs, mask)
    ratios = policy - ref
    if kind in ("ipo", "sigmoid_norm"):
        ratios = ratios / checks.lengths(mask)
    chosen, rejected = ratios.chunk(2)
    if kind == "aot":  # these two compare quantiles, where the others compare pairs
        chosen, rejected = _margins(policy).sort().values, _margins(ref).sort().values
    elif kind == "aot_unpaired":
        chosen, rejected = chosen.sort().values, rejected.sort().values
    losses = _PAIR_LOSSES[kind](beta * chosen, beta * rejected, beta, flip)
    return losses.mean() + _chosen_nll(log_probs, mask, nll_weight)


def kto(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    mask: Tensor,
    desirable: Tensor,
    *,
    kl: Tensor | float,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """Kahneman-Tversky optimization, of sequences that need not come in pairs.

    Args:
        ref_log_probs: The reference model's, for each token or summed to `[batch]`.
        desirable: Boolean `[batch]`.
        kl: The reference point: the mean log-ratio of mismatched prompts and completions. It gets
            no gradient, and is raised to 0. With 0, this is the unpaired APO-zero.
    """
    log_probs, mask = checks.tokens(log_probs, mask)
    checks.expect_beside("desirable", desirable, mask, [torch.bool], mask.shape[:1])
    ratios = log_probs.sum(-1) - _reference_sums(ref_log_probs, mask)
    kl = (
        checks.scalar("kl", kl, mask).clamp(min=0)
        if isinstance(kl, Tensor)
        else max(checks.real("kl", kl), 0)
    )
    rewards = checks.positive("beta", beta) * (ratios - kl)
    of_desirable = checks.not_negative("desirable_weight", desirable_weight) * torch.sigmoid(
        -rewards
    )
    of_undesirable = checks.not_negative("undesirable_weight", undesirable_weight) * torch.sigmoid(
        rewards
    )
    return torch.where(desirable, of_desirable, of_undesirable).mean()


def orpo(
    log_probs: Tensor, mask: Tensor, *, beta: float = 0.1, nll_mask: Tensor | None = None
) -> Tensor:
    """Odds ratio preference optimization: the chosen tokens' cross-entropy, and a penalty.

    Args:
        nll_mask: The tokens of the cross-entropy, if not those of `mask`. TRL's has the prompts.
    """
    completions, mask = _pairs(log_probs, mask)
    nll = _chosen_nll(
        *checks.tokens(log_probs, mask if nll_mask is None else nll_mask, "nll_mask"), 1.0
    )
    means = (completions.sum(-1) / checks.lengths(mask)).clamp(max=-_CERTAIN)
    log_odds = means - torch.log(-torch.expm1(means))
    return nll - checks.not_negative("beta", beta) * logsigmoid(_margins(log_odds)).mean()


def cpo(
    log_probs: Tensor,
    mask: Tensor,
    *,
    kind: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    nll_weight: float = 1.0,
) -> Tensor:
    """Contrastive preference optimization: `dpo` with no reference, and a cross-entropy.

    Args:
        kind: `"sigmoid"`, `"hinge"` or `"ipo"`.
    """
    checks.expect_choice("kind", kind, ("sigmoid", "hinge", "ipo"))
    log_probs, mask = _pairs(log_probs, mask)
    beta, flip = checks.positive("beta", beta), _smoothing(label_smoothing, kind)
    rewards = beta * log_probs.sum(-1)
    chosen, rejected = (rewards / checks.lengths(mask) if kind == "ipo" else rewards).chunk(2)
    losses = _PAIR_LOSSES[kind](chosen, rejected, beta, flip)
    return losses.mean() + _chosen_nll(log_probs, mask, nll_weight)


def simpo(
    log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 2.0,
    gamma: float = 0.5,
    label_smoothing: float = 0.0,
    nll_weight: float = 0.0,
) -> Tensor:
    """Simple preference optimization: the mean log-probabilities should differ by a margin.

    Args:
        gamma: That margin, after the means are multiplied by `beta`.
    """
    log_probs, mask = _pairs(log_probs, mask)
    rewards = checks.positive("beta", beta) * log_probs.sum(-1) / checks.lengths(mask)
    margins = _margins(rewards) - checks.not_negative("gamma", gamma)
    losses = _logistic(margins, _smoothing(label_smoothing, "sigmoid"))
    return losses.mean() + _chosen_nll(log_probs, mask, nll_weight)


def _logistic(margin: Tensor, flip: float) -> Tensor:
    return -(1 - flip) * logsigmoid(margin) - flip * logsigmoid(-margin)


def _robust(margin: Tensor, flip: float) -> Tensor:
    return (flip * logsigmoid(-margin) - (1 - flip) * logsigmoid(margin)) / (1 - 2 * flip)


def _exo(margin: Tensor, flip: float) -> Tensor:
    right, wrong = logsigmoid(margin), logsigmoid(-margin)
    return right.exp() * (right - math.log1p(-flip)) + wrong.exp() * (wrong - math.log(flip))


def _discopop(margin: Tensor) -> Tensor:
    return torch.lerp(-logsigmoid(margin), (-margin).exp(), (margin / _DISCOPOP_TAU).sigmoid())


# Of the chosen and the rejected sequence's reward, which is beta times its log-ratio.
_PAIR_LOSSES: dict[str, Callable[[Tensor, Tensor, float, float], Tensor]] = {
    "sigmoid": lambda c, r, beta, flip: _logistic(c - r, flip),
    "sigmoid_norm": lambda c, r, beta, flip: _logistic(c - r, flip),
    "aot": lambda c, r, beta, flip: _logistic(c - r, flip),
    "aot_unpaired": lambda c, r, beta, flip: _logistic(c - r, flip),
    "robust": lambda c, r, beta, flip: _robust(c - r, flip),
    "exo_pair": lambda c, r, beta, flip: _exo(c - r, flip),
    "hinge": lambda c, r, *_: torch.relu(1 - (c - r)),
    "ipo": lambda c, r, beta, _: ((c - r - 0.5) / beta) ** 2,
    "sppo_hard": lambda c, r, beta, _: ((c - 0.5) ** 2 + (r + 0.5) ** 2) / beta**2,
    "nca_pair": lambda c, r, *_: -logsigmoid(c) - (logsigmoid(-c) + logsigmoid(-r)) / 2,
    "bco_pair": lambda c, r, *_: -logsigmoid(c) - logsigmoid(-r),
    "apo_zero": lambda c, r, *_: torch.sigmoid(-c) + torch.sigmoid(r),
    "apo_down": lambda c, r, *_: torch.sigmoid(c) + torch.sigmoid(r - c),
    "discopop": lambda c, r, *_: _discopop(c - r),
}
_SMOOTHED = ("sigmoid", "sigmoid_norm", "aot", "aot_unpaired", "robust", "exo_pair")


def _margins(of_sequences: Tensor) -> Tensor:
    chosen, rejected = of_sequences.chunk(2)
    return chosen - rejected


def _chosen_nll(log_probs: Tensor, mask: Tensor, weight: float) -> Tensor | float:
    if checks.not_negative("nll_weight", weight) == 0:
        return 0.0
    pairs = len(mask) // 2
    return -weight * log_probs[:pairs].sum() / mask[:pairs].sum().clamp(min=1)


# Arguments


def _pairs(log_probs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    log_probs, mask = checks.tokens(log_probs, mask)
    if len(log_probs) % 2:
        raise check.refuse_shape("log_probs", log_probs, "as many rejected rows as chosen ones")
    return log_probs, mask


def _reference_sums(log_probs: Tensor, mask: Tensor) -> Tensor:
    checks.expect_beside(
        "ref_log_probs", log_probs, mask, checks.FLOATS, mask.shape, mask.shape[:1]
    )
    if log_probs.dim() == 1:
        return log_probs.detach().float()
    return checks.constant("ref_log_probs", log_probs, mask).sum(-1)


def _smoothing(value: object, kind: str) -> float:
    flip = checks.not_negative("label_smoothing", value)
    if flip >= 0.5:
        raise ValueError(f"label_smoothing must be less than 0.5, got {flip}")
    if flip > 0 and kind not in _SMOOTHED:
        raise ValueError(f"label_smoothing must be 0 for kind={kind!r}, which does not use it")
    if flip == 0 and kind == "exo_pair":
        raise ValueError("label_smoothing must be positive for kind='exo_pair', such as 0.001")
    return flip
