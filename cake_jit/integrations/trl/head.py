"""`linear_log_probs` as the head that TRL's SFT, DPO, KTO, GRPO and RLOO trainers give a model."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from cake_jit import reference
from cake_jit.errors import Refusal
from cake_jit.families.log_probs.op import linear_log_probs
from cake_jit.integrations.trl import probe
from cake_jit.integrations.trl.redirect import reader_of, redirect, restore
from cake_jit.nn.fallbacks import Reporter
from cake_jit.nn.plain import why_not_beside, why_not_plain

NAME = "_ChunkedLogProbFunction"
INSTEAD = "TRL's own loss runs"
# TRL's outputs beside the log-probabilities, each with the field of `TokenStats` that gives it.
_EXTRAS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_sq_probs",
    "mean_logits": "mean_logits",
    "is_top1": "predicted",
}


def forwards_in(model: nn.Module) -> list[FunctionType]:
    """Those that TRL has given it. With PEFT or a wrapper, they are on a module within."""
    found = (reader_of(NAME, vars(each).get("forward")) for each in model.modules())
    return list(dict.fromkeys(filter(None, found)))


def confirm(model: nn.Module) -> None:
    if not (forwards := forwards_in(model)):
        raise Refusal(f"TRL has not given it a forward that calls {NAME}")
    for theirs in {each.__globals__[NAME] for each in forwards}:
        if not (isinstance(theirs, type) and issubclass(theirs, torch.autograd.Function)):
            raise Refusal(f"this TRL's {NAME} is not an autograd function")
        probe.expect_parameters(NAME, theirs.forward, _outputs)
        head = probe.sample(probe.CLASSES, 8), probe.sample(probe.CLASSES)
        targets = torch.arange(probe.TOKENS, device="cpu")
        args = probe.sample(probe.TOKENS, 8), *head, targets, 0.7, 8, 3.0, 0.5, tuple(_EXTRAS)
        ours = partial(_outputs, reference.linear_log_probs, *args)
        probe.expect_same(NAME, partial(theirs.apply, *args), ours)


def install(model: nn.Module, reporter: Reporter) -> None:
    for forward in forwards_in(model):
        redirect(forward, NAME, _Head(forward.__globals__[NAME], reporter))


def uninstall(model: nn.Module) -> None:
    for forward in forwards_in(model):
        restore(forward)


class _Head:
    def __init__(self, theirs: Any, reporter: Reporter) -> None:
        self.theirs, self.reporter = theirs, reporter

    def apply(self, *args: Any) -> probe.Results:
        hidden, weight = args[:2]
        cause = why_not_plain(hidden) or why_not_beside(weight, "head's weight")
        if any(ids is not None for ids in args[9:11]):
            cause = "it is given support_ids or score_ids"
        if cause is None:
            return _outputs(linear_log_probs, *args)
        self.reporter.fall_back(cause, INSTEAD)
        results: probe.Results = self.theirs.apply(*args)
        return results


def _outputs(
    op: Callable[..., Any],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = tuple(_EXTRAS),
    support_ids: None = None,
    score_ids: None = None,
    vocab_size: int | None = None,
) -> probe.Results:
    """After `op`, these are the parameters of TRL's function, and the results are its own."""
    weight, bias = as_scored(hidden, weight, bias, vocab_size)
    stats = op(
        hidden,
        weight,
        targets,
        bias=bias,
        extras=tuple(field for name, field in _EXTRAS.items() if name in outputs),
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=final_logit_softcapping,
    )
    is_top1 = None if stats.predicted is None else stats.predicted == targets
    return stats.log_probs, stats.entropy, stats.log_sum_sq_probs, stats.mean_logits, is_top1, None


def as_scored(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """A head as TRL would multiply by it: whole under FSDP2, without padding, and cast."""

    def prepared(tensor: Tensor) -> Tensor:
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.full_tensor()
        if vocab_size is not None:
            tensor = tensor[:vocab_size]
        return tensor if torch.is_autocast_enabled(hidden.device.type) else tensor.to(hidden.dtype)

    return prepared(weight), None if bias is None else prepared(bias)
