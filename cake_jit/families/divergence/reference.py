"""The divergences in float64, with PyTorch's autograd. The kernels match within a tolerance."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["divergence", "linear_divergence"]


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
    counted = student.new_ones(student.shape[:-1]).bool() if mask is None else mask.bool()

    def shaped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
        z = logits.double().where(counted[..., None], 1) * scale
        return (z if softcap is None else softcap * (z / softcap).tanh()) / temperature

    student = shaped(student, student_logit_scale, student_softcap)
    teacher = shaped(teacher.detach(), teacher_logit_scale, teacher_softcap)
    result = _between(student, teacher, kind, beta).where(counted, 0)
    if reduction != "none":
        result = result.sum() / counted.sum() if reduction == "mean" else result.sum()
    if not return_entropy:
        return result
    return result, torch.special.entr(student.detach().softmax(-1)).sum(-1).where(counted, 0)


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())

    student = logits(student_hidden, student_weight, student_bias)
    teacher = logits(teacher_hidden, teacher_weight, teacher_bias)
    return divergence(student, teacher, **keywords)


def _between(student: Tensor, teacher: Tensor, kind: str, beta: float) -> Tensor:
    is_class = ~(student.isneginf() & teacher.isneginf())
    if kind == "cosine":
        return 1 - F.cosine_similarity(student.where(is_class, 0), teacher.where(is_class, 0), -1)
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    if kind == "tvd":
        return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2
    if kind == "kl" or (kind == "jsd" and beta == 0):
        return _kl(log_p, log_q)
    if kind == "reverse_kl" or beta == 1:
        return _kl(log_q, log_p)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q.where(is_class, 0) + math.log1p(-beta))
    return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    return (p * (log_p - log_q).where(p != 0, 0)).sum(-1)
