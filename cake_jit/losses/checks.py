"""Checks the arguments that several losses take, and brings them into one form."""

import math
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.ops import arguments as check
from cake_jit.scalars import as_number

FLOATS, INTEGERS = (*check.FLOATS,), (torch.int64, torch.int32)


def tokens(log_probs: Tensor, mask: Tensor, name: str = "mask") -> tuple[Tensor, Tensor]:
    """As float32 with zeros where they do not count, whatever was there, and a boolean mask."""
    if check.expect_tensor("log_probs", log_probs, *FLOATS).dim() != 2:
        raise check.refuse_shape("log_probs", log_probs, "shape [batch, length]")
    expect_beside(name, mask, log_probs, (torch.bool, *INTEGERS), log_probs.shape)
    return torch.where(mask.bool(), log_probs.float(), 0), mask.bool()


def lengths(mask: Tensor) -> Tensor:
    return mask.sum(-1).clamp(min=1)


def constant(name: str, log_probs: Tensor | None, mask: Tensor) -> Tensor:
    """Another model's log-probabilities, as `tokens` gives the policy's, with no gradient."""
    given = expect_beside(name, log_probs, mask, FLOATS, mask.shape)
    return torch.where(mask, given.detach().float(), 0)


def scalar(name: str, value: Tensor, like: Tensor) -> Tensor:
    expect_beside(name, value, like, (*FLOATS, *INTEGERS), (), (1,))
    return value.detach().float().reshape(())


def expect_beside(
    name: str, value: object, like: Tensor, dtypes: Iterable[torch.dtype], *shapes: Sequence[int]
) -> Tensor:
    tensor = check.expect_tensor(name, value, *dtypes)
    check.expect_device(name, tensor, like.device)
    if not any(tensor.shape == each for each in shapes):
        wanted = " or ".join(str(list(each)) for each in shapes)
        raise check.refuse_shape(name, tensor, f"shape {wanted}")
    return tensor


def expect_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(unknown(name, value, choices, list_all=True))


def real(name: str, value: object, low: float = -math.inf) -> float:
    number = as_number(name, value)
    if not -math.inf < number < math.inf or number < low:
        bound = "" if low == -math.inf else f" and at least {low:g}"
        raise ValueError(f"{name} must be finite{bound}, got {number}")
    return number


def not_negative(name: str, value: object) -> float:
    return real(name, value, low=0)


def positive(name: str, value: object) -> float:
    if (number := real(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number
