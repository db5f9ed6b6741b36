"""Distillation from a teacher's last layer."""

from torch import Tensor

from cake_jit.families.divergence import linear, with_labels
from cake_jit.families.divergence.call import Settings, checked_settings
from cake_jit.families.divergence.op import checked_head
from cake_jit.losses import checks
from cake_jit.ops import arguments as check
from cake_jit.ops.vocabulary import expect_integer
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
    student = checked_head("student", student_hidden, student_weight, student_bias)
    teacher = checked_head("teacher", teacher_hidden, teacher_weight, teacher_bias, student)
    scales = (student_logit_scale, student_softcap, teacher_logit_scale, teacher_softcap)
    settings = checked_settings(Settings(kind, beta, temperature, *scales, return_entropy=False))
    needs = [check.any_requires_grad(each) for each in student]
    layers = (*student, *(None if each is None else each.detach() for each in teacher))
    if nll_weight == 0:
        mask = target != as_number("ignore_index", ignore_index)
        loss: Tensor = linear.FORWARD(*layers, mask, needs, "mean", settings)[0]
    else:
        ignore_index = expect_integer("ignore_index", ignore_index, -(2**63))
        rest = (target.long(), needs, ignore_index, nll_weight, settings)
        loss = with_labels.LOSS(*layers, *rest)[0]
    return loss
