"""Distillation from a teacher's last layer."""

from torch import Tensor

from cake_jit.families.cross_entropy.op import linear_cross_entropy
from cake_jit.families.divergence.op import linear_divergence
from cake_jit.losses import checks
from cake_jit.ops import arguments as check
from cake_jit.scalars import as_number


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
    checks.expect_beside(
        "target", target, student_hidden, checks.INTEGERS, student_hidden.shape[:-1]
    )
    nll_weight = checks.not_negative("nll_weight", nll_weight)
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
