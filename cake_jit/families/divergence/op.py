"""Divergences between a student and a teacher: of logits, or of their last projections' inputs."""

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.families.divergence import from_logits, linear, reduced
from cake_jit.families.divergence.call import Settings, checked_mask, checked_settings
from cake_jit.ops.arguments import (
    any_requires_grad,
    autocast,
    expect_device,
    expect_like,
    expect_rows,
    refuse_shape,
)

_REDUCTIONS = ("none", "sum", "mean")


def divergence(
    student: Tensor,
    teacher: Tensor,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "none",
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's divergence as float32, with a gradient for `student` alone.

    Args:
        student: Logits or log-probabilities, BF16, FP16 or FP32 `[..., classes]`.
        teacher: The same shape, in any of those dtypes.
        kind: `"kl"` from the teacher's softmax to the student's, `"reverse_kl"`, `"jsd"`, `"tvd"`,
            or `"cosine"` between the logits.
        beta: The teacher's share of JSD's mixture. 0 means `"kl"`, and 1 `"reverse_kl"`.
        temperature: Divides both models' logits, after any scale and cap.
        mask: bool, int64 or int32 `[...]`. Where it is zero, so are the result and the gradient.
        reduction: `"none"`, `"sum"`, or `"mean"` over the tokens that are not masked. With the
            last two, forward also writes the gradient, so the logits are read once.
        student_logit_scale: Multiplies the student's logits first.
        student_softcap: Then makes them softcap * tanh(logit / softcap).
        teacher_logit_scale: The same for the teacher.
        teacher_softcap: The same for the teacher.
        return_entropy: Also returns the student's entropy at each token, which has no gradient.
    """
    expect_rows("student", student)
    expect_rows("teacher", teacher)
    expect_device("teacher", teacher, student.device)
    if teacher.shape != student.shape:
        must = f"the student's tokens and vocabulary, shape {list(student.shape)}"
        raise refuse_shape("teacher", teacher, must)
    scales = (student_logit_scale, student_softcap, teacher_logit_scale, teacher_softcap)
    settings = checked_settings(Settings(kind, beta, temperature, *scales, return_entropy))
    mask = checked_mask(mask, student)
    _expect_reduction(reduction)
    inputs = (student, teacher.detach(), mask)
    # An FP16 gradient would underflow before a loss scale could reach it.
    if reduction != "none" and any_requires_grad(student) and student.dtype != torch.float16:
        result, entropy, _ = reduced.WITH_GRADIENT(*inputs, reduction, settings)
    else:
        by_token, entropy, _ = from_logits.FORWARD(*inputs, settings)
        result = reduced.reduce(by_token, mask, reduction)
    return (result, entropy) if return_entropy else result


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    kind: str = "kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "none",
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`divergence` of each model's `F.linear(hidden, weight, bias)`, a chunk of logits at a time.

    A hidden state is `[..., width]` and a weight `[classes, width]`. The models may differ in width
    and dtype. `reduction` is `"none"`, `"sum"`, or `"mean"` over the tokens that are not masked.
    The last two save backward from making the logits again. The entropy is never reduced.
    """
    student = checked_head("student", student_hidden, student_weight, student_bias)
    teacher = checked_head("teacher", teacher_hidden, teacher_weight, teacher_bias, student)
    _expect_reduction(reduction)
    scales = (student_logit_scale, student_softcap, teacher_logit_scale, teacher_softcap)
    settings = checked_settings(Settings(kind, beta, temperature, *scales, return_entropy))
    mask = checked_mask(mask, student.hidden)
    needs = [reduction != "none" and any_requires_grad(each) for each in student]
    frozen = [None if each is None else each.detach() for each in teacher]
    result, entropy, *_ = linear.FORWARD(*student, *frozen, mask, needs, reduction, settings)
    return (result, entropy) if return_entropy else result


def _expect_reduction(reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(unknown("reduction", reduction, _REDUCTIONS, list_all=True))


def checked_head(
    model: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    student: linear.Layer | None = None,
) -> linear.Layer:
    hidden, weight, bias = autocast((hidden, weight, bias))
    expect_rows(f"{model}_hidden", hidden)
    expect_rows(f"{model}_weight", weight)
    if student is not None:
        expect_device(f"{model}_hidden", hidden, student.hidden.device)
        tokens, classes = student.hidden.shape[:-1], student.weight.shape[0]
        if hidden.shape[:-1] != tokens:
            raise refuse_shape(f"{model}_hidden", hidden, f"the student's tokens, {list(tokens)}")
        if weight.shape[0] != classes:
            must = f"the student's vocabulary, {classes} rows"
            raise refuse_shape(f"{model}_weight", weight, must)
    expect_like(f"{model}_weight", weight, hidden, (weight.shape[0], hidden.shape[-1]))
    if bias is not None:
        expect_like(f"{model}_bias", bias, hidden, weight.shape[:1])
    return linear.Layer(hidden, weight, bias)
