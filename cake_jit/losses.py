"""Losses for post-training, as float32 scalars. See docs/post-training.md.

All but `distillation` take what `token_log_probs` or `linear_log_probs` returns as `log_probs`,
`[batch, length]`, and a `mask` of the tokens that count. A batch of pairs has all the chosen
sequences first, and then the rejected ones in the same order.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cake_jit.errors import unknown
from cake_jit.families.cross_entropy.op import linear_cross_entropy
from cake_jit.families.divergence.op import linear_divergence
from cake_jit.ops import arguments as check
from cake_jit.scalars import as_number

__all__ = ["cpo", "distillation", "dpo", "grpo", "kto", "orpo", "simpo"]

_FLOATS, _INTEGERS = (*check.FLOATS,), (torch.int64, torch.int32)
_DISCOPOP_TAU, _SAPO_TAUS = 0.05, (1.0, 1.05)  # as in their papers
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
    _expect_choice("kind", kind, _PAIR_LOSSES)
    beta, flip = _positive("beta", beta), _smoothing(label_smoothing, kind)
    policy, ref = log_probs.sum(-1), _reference_sums(ref_log_probs, mask)
    ratios = policy - ref
    if kind in ("ipo", "sigmoid_norm"):
        ratios = ratios / _lengths(mask)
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
    log_probs, mask = _tokens(log_probs, mask)
    _expect_beside("desirable", desirable, mask, [torch.bool], mask.shape[:1])
    ratios = log_probs.sum(-1) - _reference_sums(ref_log_probs, mask)
    kl = _scalar("kl", kl, mask).clamp(min=0) if isinstance(kl, Tensor) else max(_real("kl", kl), 0)
    rewards = _positive("beta", beta) * (ratios - kl)
    of_desirable = _weight("desirable_weight", desirable_weight) * torch.sigmoid(-rewards)
    of_undesirable = _weight("undesirable_weight", undesirable_weight) * torch.sigmoid(rewards)
    return torch.where(desirable, of_desirable, of_undesirable).mean()


def orpo(
    log_probs: Tensor, mask: Tensor, *, beta: float = 0.1, nll_mask: Tensor | None = None
) -> Tensor:
    """Odds ratio preference optimization: the chosen tokens' cross-entropy, and a penalty.

    Args:
        nll_mask: The tokens of the cross-entropy, if not those of `mask`. TRL's has the prompts.
    """
    completions, mask = _pairs(log_probs, mask)
    nll = _chosen_nll(*_tokens(log_probs, mask if nll_mask is None else nll_mask, "nll_mask"), 1.0)
    means = (completions.sum(-1) / _lengths(mask)).clamp(max=-_CERTAIN)
    log_odds = means - torch.log(-torch.expm1(means))
    return nll - _weight("beta", beta) * logsigmoid(_margins(log_odds)).mean()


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
    _expect_choice("kind", kind, ("sigmoid", "hinge", "ipo"))
    log_probs, mask = _pairs(log_probs, mask)
    beta, flip = _positive("beta", beta), _smoothing(label_smoothing, kind)
    rewards = beta * log_probs.sum(-1)
    chosen, rejected = (rewards / _lengths(mask) if kind == "ipo" else rewards).chunk(2)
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
    rewards = _positive("beta", beta) * log_probs.sum(-1) / _lengths(mask)
    margins = _margins(rewards) - _weight("gamma", gamma)
    losses = _logistic(margins, _smoothing(label_smoothing, "sigmoid"))
    return losses.mean() + _chosen_nll(log_probs, mask, nll_weight)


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
    log_probs, mask = _tokens(log_probs, mask)
    _expect_choice("kind", kind, ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo"))
    _expect_choice("importance_sampling", importance_sampling, ("token", "sequence"))
    _expect_beside("advantages", advantages, mask, _FLOATS, mask.shape[:1], mask.shape)
    advantages = torch.where(mask, advantages if advantages.dim() == 2 else advantages[:, None], 0)
    low, high = _bounds(clip)

    old = log_probs if old_log_probs is None else old_log_probs
    log_ratios = token_log_ratios = log_probs - _constant("old_log_probs", old, mask)
    if importance_sampling == "sequence":
        log_ratios = (log_ratios.sum(-1) / _lengths(mask))[:, None]
    ratios = log_ratios.exp()
    if kind == "cispo":
        losses = -ratios.detach().clamp(max=high) * advantages * log_probs
    elif kind == "sapo":
        tau = torch.where(advantages > 0, *_SAPO_TAUS)
        losses = -torch.sigmoid(tau * (ratios - 1)) * 4 / tau * advantages
    else:
        losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
    if _weight("beta", beta) > 0:
        gaps = _constant("ref_log_probs", ref_log_probs, mask) - log_probs
        losses = losses + beta * (torch.expm1(gaps) - gaps) * token_log_ratios.exp()

    if isinstance(num_tokens, Tensor):
        return losses.sum() / _scalar("num_tokens", num_tokens, mask).clamp(min=1)
    if num_tokens is not None:
        return losses.sum() / _positive("num_tokens", num_tokens)
    if kind in ("grpo", "sapo"):
        return (losses.sum(-1) / _lengths(mask)).mean()
    if kind in ("dapo", "cispo"):
        return losses.sum() / mask.sum().clamp(min=1)
    return losses.mean() if kind == "dr_grpo" else losses.sum(-1).mean()


def distillation(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    nll_weight: float = 0.0,
    ignore_index: int = -100,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """The mean of `linear_divergence`, whose arguments these are, where `target` is not ignored.

    Args:
        nll_weight: Adds this times the student's cross-entropy, which has no temperature.
    """
    check.expect_rows("student_hidden", student_hidden)
    _expect_beside("target", target, student_hidden, _INTEGERS, student_hidden.shape[:-1])
    nll_weight = _weight("nll_weight", nll_weight)
    loss = linear_divergence(
        student_hidden,
        student_weight,
        teacher_hidden,
        teacher_weight,
        kind=kind,
        beta=beta,
        temperature=temperature,
        mask=target != as_number("ignore_index", ignore_index),
        reduction="mean",
        student_bias=student_bias,
        teacher_bias=teacher_bias,
        student_logit_scale=student_logit_scale,
        teacher_logit_scale=teacher_logit_scale,
        student_softcap=student_softcap,
        teacher_softcap=teacher_softcap,
    )
    assert isinstance(loss, Tensor)
    if nll_weight == 0:
        return loss
    return loss + nll_weight * linear_cross_entropy(
        student_hidden,
        student_weight,
        target,
        bias=student_bias,
        ignore_index=ignore_index,
        logit_scale=student_logit_scale,
        softcap=student_softcap,
    )


# The losses of a pair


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


def _lengths(mask: Tensor) -> Tensor:
    return mask.sum(-1).clamp(min=1)


def _chosen_nll(log_probs: Tensor, mask: Tensor, weight: float) -> Tensor | float:
    if _weight("nll_weight", weight) == 0:
        return 0.0
    pairs = len(mask) // 2
    return -weight * log_probs[:pairs].sum() / mask[:pairs].sum().clamp(min=1)


# Arguments


def _tokens(log_probs: Tensor, mask: Tensor, name: str = "mask") -> tuple[Tensor, Tensor]:
    """As float32 with zeros where they do not count, whatever was there, and a boolean mask."""
    if check.expect_tensor("log_probs", log_probs, *_FLOATS).dim() != 2:
        raise check.refuse_shape("log_probs", log_probs, "shape [batch, length]")
    _expect_beside(name, mask, log_probs, (torch.bool, *_INTEGERS), log_probs.shape)
    return torch.where(mask.bool(), log_probs.float(), 0), mask.bool()


def _pairs(log_probs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    log_probs, mask = _tokens(log_probs, mask)
    if len(log_probs) % 2:
        raise check.refuse_shape("log_probs", log_probs, "as many rejected rows as chosen ones")
    return log_probs, mask


def _constant(name: str, log_probs: Tensor | None, mask: Tensor) -> Tensor:
    """Another model's log-probabilities, as `_tokens` gives the policy's, with no gradient."""
    given = _expect_beside(name, log_probs, mask, _FLOATS, mask.shape)
    return torch.where(mask, given.detach().float(), 0)


def _reference_sums(log_probs: Tensor, mask: Tensor) -> Tensor:
    _expect_beside("ref_log_probs", log_probs, mask, _FLOATS, mask.shape, mask.shape[:1])
    if log_probs.dim() == 1:
        return log_probs.detach().float()
    return _constant("ref_log_probs", log_probs, mask).sum(-1)


def _scalar(name: str, value: Tensor, like: Tensor) -> Tensor:
    _expect_beside(name, value, like, (*_FLOATS, *_INTEGERS), (), (1,))
    return value.detach().float().reshape(())


def _expect_beside(
    name: str, value: object, like: Tensor, dtypes: Iterable[torch.dtype], *shapes: Sequence[int]
) -> Tensor:
    tensor = check.expect_tensor(name, value, *dtypes)
    check.expect_device(name, tensor, like.device)
    if not any(tensor.shape == each for each in shapes):
        wanted = " or ".join(str(list(each)) for each in shapes)
        raise check.refuse_shape(name, tensor, f"shape {wanted}")
    return tensor


def _expect_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(unknown(name, value, choices, list_all=True))


def _real(name: str, value: object, low: float = -math.inf) -> float:
    number = as_number(name, value)
    if not -math.inf < number < math.inf or number < low:
        bound = "" if low == -math.inf else f" and at least {low:g}"
        raise ValueError(f"{name} must be finite{bound}, got {number}")
    return number


def _weight(name: str, value: object) -> float:
    return _real(name, value, low=0)


def _positive(name: str, value: object) -> float:
    if (number := _real(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number


def _smoothing(value: object, kind: str) -> float:
    flip = _weight("label_smoothing", value)
    if flip >= 0.5:
        raise ValueError(f"label_smoothing must be less than 0.5, got {flip}")
    if flip > 0 and kind not in _SMOOTHED:
        raise ValueError(f"label_smoothing must be 0 for kind={kind!r}, which does not use it")
    if flip == 0 and kind == "exo_pair":
        raise ValueError("label_smoothing must be positive for kind='exo_pair', such as 0.001")
    return flip


def _bounds(clip: object) -> tuple[float, float]:
    if not isinstance(clip, tuple | list) or len(clip) != 2:
        raise TypeError(f"clip must be a pair of numbers, got {clip!r}")
    low, high = (as_number("clip", each) for each in clip)
    if not 0 <= low <= 1 <= high:
        raise ValueError(f"clip must be two ratios around 1, such as (0.8, 1.2), got {clip}")
    return low, high
