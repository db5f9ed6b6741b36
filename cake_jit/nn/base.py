"""What every patch is made of: a call that it takes, or leaves to the module with a reason."""

import inspect
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cake_jit.nn import sharding
from cake_jit.nn.fallbacks import Reporter
from cake_jit.routing.usage import Use


class Expected(NamedTuple):
    """How a module will be called, as far as `warmup` can tell."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]  # of activations: the weights', and then autocast's
    autocast: bool
    backward: bool


class Patch(Reporter):
    """Stands for `method` of one module. It is given the module at each call, and keeps none."""

    method = "forward"
    is_transient = False  # it changes what a call returns, so it lasts only while it is asked for

    def __init__(self) -> None:
        super().__init__()
        self.shadowed: object = None  # what the instance had in our place
        self.watch: object = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None}  # a weak reference

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        """The forms that its calls will run."""
        return []

    def attach(self, module: nn.Module) -> None:
        """For what else the patch does to its module."""

    def detach(self, module: nn.Module) -> None:
        """Undoes `attach`."""

    def original(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.shadowed, MethodType):
            return self.shadowed.__func__(module, *args, **kwargs)
        return getattr(type(module), self.method)(module, *args, **kwargs)


class TensorPatch(Patch):
    """Stands for a method of one tensor."""

    keyword = ""  # the tensor's name

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        _, self.keyword = inspect.signature(getattr(type(module), self.method)).parameters

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(self.keyword)
        if len(args) + len(kwargs) != 1 or not isinstance(x, Tensor):
            return self.original(module, *args, **kwargs)  # which says what is wrong with the call
        return self.run(module, x)

    def run(self, module: Any, x: Tensor) -> Any:
        raise NotImplementedError

    def run_original(self, module: nn.Module, x: Tensor, cause: str) -> Any:
        if not x.is_meta:  # which only has its shape worked out
            self.fall_back(cause)
        return self.original(module, x)


class LeafPatch(TensorPatch):
    """Reads the weights of its module's children, which ZeRO-3 must gather for it."""

    has_marked_leaf = False

    def attach(self, module: nn.Module) -> None:
        self.has_marked_leaf = not sharding.is_leaf(module)
        sharding.mark_leaf(module)

    def detach(self, module: nn.Module) -> None:
        if self.has_marked_leaf:
            sharding.unmark_leaf(module)


class Dropped(NamedTuple):
    """A setting that was asked for and will not hold: why, and what happens instead."""

    cause: str
    instead: str


@dataclass(frozen=True)
class Plan:
    """What a recognizer returns for a module that it has confirmed.

    Attributes:
        how: The report's words.
        patches: Each with the module that it is for: the confirmed one, or a child.
        covers: A child that was refused by itself, and whose work this plan takes over.
    """

    how: str
    patches: tuple[tuple[nn.Module, Patch], ...]
    dropped: Dropped | None = None
    covers: str | None = None
