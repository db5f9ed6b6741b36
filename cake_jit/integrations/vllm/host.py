"""What the parts know of the server, and what each gives back for a module."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch

from cake_jit.errors import Refusal
from cake_jit.routing.usage import Use


class Host(NamedTuple):
    config: Any  # the `VllmConfig`
    device: torch.device
    dtype: str
    fp8: bool  # whether the checkpoint is in block FP8


class Change(NamedTuple):
    """The steps only set attributes. They are taken once the forms of `uses` are loaded."""

    uses: list[Use]
    steps: list[Callable[[], None]]


def has_children(module: Any, *names: str) -> bool:
    return all(isinstance(getattr(module, name, None), torch.nn.Module) for name in names)


def is_moe(module: Any) -> bool:
    """vLLM's `MoERunner`, which holds a layer's router and experts."""
    return has_children(module, "routed_experts") and hasattr(module, "router")


def expect_class(module: Any, *classes: type) -> None:
    """A subclass may compute something else."""
    if type(module) not in classes:
        raise Refusal(f"it has a {type(module).__name__}")


def expect_methods(module: Any, base: type, *names: str) -> None:
    """That it is a `base`, and has overridden none of these."""
    if not isinstance(module, base) or any(
        getattr(type(module), name) is not getattr(base, name) for name in names
    ):
        raise Refusal(f"it has a {type(module).__name__}")


def expect_parameters(theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Of two methods. vLLM's models call them by position and by name."""
    names, expected = (list(inspect.signature(each).parameters)[1:] for each in (theirs, ours))
    if names != expected:
        raise Refusal(f"{theirs.__qualname__} takes {', '.join(names)}")


def override(owner: Any, name: str, method: Callable[..., Any]) -> None:
    """For this object alone. All share the function, so they compile to one graph."""
    vars(owner)[name] = MethodType(method, owner)
