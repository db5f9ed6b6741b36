"""Runs a model's code so that nothing else in the process can tell, nor disturb it.

PyTorch's modes, such as autocast and the default device, belong to a thread, so recognition has a
thread of its own. Random generators are shared, so a draw is refused before it is made.
"""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from cake_jit.errors import Refusal

Result = TypeVar("Result")


def in_own_thread(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1, "cake_jit.patch") as pool:
        return pool.submit(work).result()


@contextlib.contextmanager
def isolated(double: nn.Module) -> Iterator[None]:
    """Runs a stand-in. Any failure, random draw or change of state is a refusal."""
    state = _state(double)
    try:
        with _WithoutDraws(), _without_python_draws():
            yield
    except Refusal:
        raise
    except fx.proxy.TraceError as error:
        raise Refusal("its steps depend on its input") from error
    except Exception as error:  # the code is the model's, and may raise anything
        cause = str(error).partition("\n")[0]
        raise Refusal(f"it could not be probed ({type(error).__name__}: {cause})") from error
    if _state(double) != state:
        raise Refusal("it keeps state between calls")


class _WithoutDraws(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if "dropout" in name:
            rate, is_training = _dropout(*args, **kwargs)
            if rate > 0 and is_training:
                raise Refusal("it has dropout")
            return args[0]
        if _draws(name):
            raise Refusal("it draws random numbers")
        return function(*args, **kwargs)


def _dropout(_: object, p: float, train: bool = True, **kwargs: bool) -> tuple[float, bool]:
    """Reads the arguments of `torch.dropout` or of `F.dropout`."""
    return p, kwargs.get("training", train)


@functools.cache
def _draws(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = [getattr(op, each) for each in op.overloads()] if callable(op) else []
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


@contextlib.contextmanager
def _without_python_draws() -> Iterator[None]:
    """A profile function sees each call of this thread before it is made."""

    def refuse_draws(_: FrameType, event: str, called: object) -> None:
        if event == "c_call" and isinstance(getattr(called, "__self__", None), random.Random):
            raise Refusal("it draws random numbers")

    before = sys.getprofile()
    sys.setprofile(refuse_draws)
    try:
        yield
    finally:
        sys.setprofile(before)


def _state(double: nn.Module) -> list[object]:
    """Changes when an attribute is assigned, or a container grows."""
    return [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else None)
        for each in double.modules()
        for name, value in vars(each).items()
    ]
