"""A call's settings and results, and the checks that name a bad argument."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.ops.arguments import expect_number
from cake_jit.ops.vocabulary import checked_shard, expect_integer

EXTRAS = ("entropy", "predicted", "mean_logits", "log_sum_sq_probs")


class TokenStats(NamedTuple):
    """One value for each token. An extra that was not asked for is None.

    Attributes:
        log_probs: Of the targets, with a gradient.
        entropy: In nats, with a gradient.
        predicted: int64, the first class with the largest logit.
        mean_logits: After the scale, the soft cap and the temperature.
        log_sum_sq_probs: The log of the sum of the squared probabilities.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    predicted: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None


class Settings(NamedTuple):
    extras: list[bool]  # for each of EXTRAS
    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int
    group: str | None  # its name, which an op can take
    vocab_start: int | torch.SymInt

    @property
    def all_extras(self) -> bool:
        """Whether any but the entropy is wanted, which the kernels find either way."""
        return any(self.extras[1:])


def checked_settings(
    extras: Sequence[str],
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    group: Any,
    vocab_start: int | None,
    width: int,
) -> Settings:
    if not isinstance(extras, (tuple, list, set, frozenset)):
        raise TypeError(f"extras must be a tuple of names, got {type(extras).__name__}")
    for name in extras:
        if name not in EXTRAS:
            raise ValueError(unknown("name in extras", name, EXTRAS, list_all=True))
    # Within these bounds, a quotient of any two is a normal float32.
    temperature = expect_number("temperature", temperature, 1e-15, 1e15)
    logit_scale = expect_number("logit_scale", logit_scale, 1e-15, 1e15)
    if softcap is not None:
        softcap = expect_number("softcap", softcap, 1e-15, 1e15)
    return Settings(
        [name in extras for name in EXTRAS],
        temperature,
        logit_scale,
        softcap,
        expect_integer("ignore_index", ignore_index, -(2**63)),
        *checked_shard(group, vocab_start, width),
    )


def new_results(target: Tensor, settings: Settings) -> list[Tensor]:
    """What an op returns: the rows' softmax for backward, `log_probs`, and the wanted extras."""
    names = [name for name, wanted in zip(EXTRAS, settings.extras, strict=True) if wanted]
    dtypes = [torch.int64 if name == "predicted" else torch.float32 for name in names]
    softmax = target.new_empty(target.numel(), 4, dtype=torch.float32)
    return [softmax, *(target.new_empty(target.shape, dtype=t) for t in (torch.float32, *dtypes))]


def stats_in(results: Sequence[Any], settings: Settings) -> TokenStats:
    """Names an op's results, or their gradients."""
    extras = iter(results[2:])
    return TokenStats(results[1], *[next(extras) if wanted else None for wanted in settings.extras])


def mark_constants(
    ctx: Any, results: Sequence[Tensor], settings: Settings, *others: Tensor | None
) -> None:
    """Only `log_probs` and `entropy` have gradients."""
    constants = [results[0], *stats_in(results, settings)[2:], *others]
    ctx.mark_non_differentiable(*[each for each in constants if each is not None])
