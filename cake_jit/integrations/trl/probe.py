"""Confirms that a private function of TRL still takes and computes what its stand-in does."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.errors import Refusal
from cake_jit.nn.isolation import in_own_thread

Results = Sequence[Tensor | None]
TOKENS, CLASSES = 4, 7


def sample(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def expect_parameters(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Older releases lack the last few."""
    given = [each for each in inspect.signature(theirs).parameters if each != "ctx"]
    known = [each for each in inspect.signature(ours).parameters if each != "op"]
    for index, each in enumerate(given):
        if known[index : index + 1] != [each]:
            raise Refusal(f"this TRL's {name} takes {each} as argument {index + 1}")


def expect_same(name: str, theirs: Callable[[], Results], ours: Callable[[], Results]) -> None:
    try:
        found = in_own_thread(theirs)  # which is outside any autocast
    except Exception as error:  # the code is TRL's, and may raise anything
        raise Refusal(f"this TRL's {name} could not be probed ({error!r})") from error
    expected = in_own_thread(ours)
    try:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
    except (AssertionError, TypeError) as error:
        raise Refusal(f"this TRL's {name} computes something else") from error
