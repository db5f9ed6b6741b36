"""A divergence's settings, and the checks that name a bad argument."""

from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.ops.arguments import (
    expect_device,
    expect_flags,
    expect_number,
    expect_tensor,
    refuse_shape,
)

KINDS = ("kl", "reverse_kl", "jsd", "tvd", "cosine")
_LEAST, _MOST = 1e-12, 1e12  # so that a quotient of two is a float32


class Settings(NamedTuple):
    kind: str
    beta: float
    temperature: float
    student_logit_scale: float
    student_softcap: float | None
    teacher_logit_scale: float
    teacher_softcap: float | None
    return_entropy: bool


def checked_settings(given: Settings) -> Settings:
    """JSD at either end of `beta` becomes the KL that it stands for."""
    kind = given.kind
    if kind not in KINDS:
        raise ValueError(unknown("kind", kind, KINDS, list_all=True))
    expect_flags(return_entropy=given.return_entropy)
    if given.return_entropy and kind == "cosine":
        raise ValueError("return_entropy must be False for kind='cosine', which takes no softmax")
    beta = expect_number("beta", given.beta, 0, 1)
    if kind == "jsd" and beta in (0, 1):
        kind = "kl" if beta == 0 else "reverse_kl"
    return Settings(
        kind,
        beta,
        expect_number("temperature", given.temperature, _LEAST, _MOST),
        expect_number("student_logit_scale", given.student_logit_scale, _LEAST, _MOST),
        _checked_cap("student_softcap", given.student_softcap),
        expect_number("teacher_logit_scale", given.teacher_logit_scale, _LEAST, _MOST),
        _checked_cap("teacher_softcap", given.teacher_softcap),
        given.return_entropy,
    )


def checked_mask(mask: Tensor | None, beside: Tensor) -> Tensor | None:
    """`beside` has one more dimension. Returns bool."""
    if mask is None:
        return None
    expect_tensor("mask", mask, torch.bool, torch.int64, torch.int32)
    expect_device("mask", mask, beside.device)
    if mask.shape != beside.shape[:-1]:
        raise refuse_shape("mask", mask, f"shape {list(beside.shape[:-1])}, a value for each token")
    return mask.bool()


def _checked_cap(name: str, value: float | None) -> float | None:
    return None if value is None else expect_number(name, value, _LEAST, _MOST)
