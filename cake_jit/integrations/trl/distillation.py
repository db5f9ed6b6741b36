"""`linear_divergence` as the loss of TRL's `DistillationTrainer`."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from cake_jit import reference
from cake_jit.errors import Refusal
from cake_jit.families.divergence.op import linear_divergence
from cake_jit.integrations.trl import probe
from cake_jit.integrations.trl.head import INSTEAD, as_scored
from cake_jit.integrations.trl.redirect import reader_of, redirect, restore
from cake_jit.nn.fallbacks import Reporter
from cake_jit.nn.plain import why_not_plain

NAME, METHOD = "_chunked_divergence_loss", "_compute_loss"


def confirm(trainer: Any) -> None:
    theirs = _method(trainer).__globals__[NAME]
    probe.expect_parameters(NAME, theirs, _loss)
    hidden = probe.sample(1, probe.TOKENS, 8), probe.sample(1, probe.TOKENS, 16)
    weights = probe.sample(probe.CLASSES, 8), probe.sample(probe.CLASSES, 16)
    mask = torch.arange(probe.TOKENS, device="cpu")[None] > 0
    bias = probe.sample(probe.CLASSES)
    for beta, count in ((0.0, None), (0.3, 5), (1.0, None)):
        args = *hidden, *weights, mask, beta, count, bias, -bias, 0.5, 0.25, 3.0, 2.0, 0.7
        ours = partial(_loss, reference.linear_divergence, *args)
        probe.expect_same(NAME, partial(theirs, *args), ours)


def install(trainer: Any, reporter: Reporter) -> None:
    """The class's method is every trainer's, so this one gets a copy."""
    shared = _method(trainer)
    own = FunctionType(
        shared.__code__, shared.__globals__, None, shared.__defaults__, shared.__closure__
    )
    own.__kwdefaults__ = shared.__kwdefaults__
    redirect(own, NAME, partial(_choose, shared.__globals__[NAME], reporter))
    vars(trainer)[METHOD] = MethodType(own, trainer)


def uninstall(trainer: Any) -> None:
    if own := reader_of(NAME, vars(trainer).get(METHOD)):
        was_ours = restore(own)
        if was_ours and getattr(vars(trainer)[METHOD], "__func__", None) is own:
            del vars(trainer)[METHOD]


def _method(trainer: Any) -> FunctionType:
    method = getattr(trainer, METHOD, None)
    function = reader_of(NAME, method)
    own: object = getattr(method, "__func__", None)
    if function is None or function is not own:
        raise Refusal(f"the trainer's {METHOD} does not call {NAME} itself")
    return function


def _choose(
    theirs: Callable[..., probe.Results], reporter: Reporter, /, *args: Any, **kwargs: Any
) -> probe.Results:
    cause = why_not_plain(args[0]) or why_not_plain(args[1], "teacher's hidden state")
    if cause is None:
        return _loss(linear_divergence, *args, **kwargs)
    reporter.fall_back(cause, INSTEAD)
    return theirs(*args, **kwargs)


def _loss(
    op: Callable[..., Any],
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> probe.Results:
    """After `op`, these are the parameters of TRL's function.

    Returns the loss, the sum of the student's entropies, and the number of tokens.
    """
    mask = completion_mask != 0
    # As TRL does, this waits for the GPU, to spare the padding its GEMMs.
    student, teacher = student_hidden_states[mask], teacher_hidden_states[mask]
    student_weight, student_bias = as_scored(
        student, student_lm_head_weight, student_lm_head_bias, vocab_size
    )
    teacher_weight, teacher_bias = as_scored(
        teacher, teacher_lm_head_weight, teacher_lm_head_bias, vocab_size
    )
    total, entropy = op(
        student,
        student_weight,
        teacher,
        teacher_weight,
        kind="jsd",
        beta=beta,
        temperature=temperature,
        student_bias=student_bias,
        teacher_bias=teacher_bias,
        student_logit_scale=student_logit_scale,
        teacher_logit_scale=teacher_logit_scale,
        student_softcap=student_final_logit_softcapping,
        teacher_softcap=teacher_final_logit_softcapping,
        reduction="sum",
        return_entropy=True,
    )
    count = mask.sum()
    items = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(items, device=total.device), entropy.sum(), count
