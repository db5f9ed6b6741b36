"""Replaces the methods of one module, and puts them back.

A replacement is an attribute of the instance. So the class, the children and the state dict stay
as they were, and `copy.deepcopy` and `pickle` carry the patch along.
"""

import inspect
from dataclasses import dataclass
from types import CodeType, MethodType
from typing import Any

from torch import Tensor, nn

_INSTALLED = "_cake_jit_replacements"


class Replacement:
    """Stands for `method` of `module`. A subclass defines `__call__`."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.active = False
        self.shadowed: object = None  # what the instance had in our place

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    # As of a bound method. The Trainer, `generate` and `torch.export` read these.
    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_bound(self.module, self.method))

    @property
    def __code__(self) -> CodeType:
        return _bound(self.module, self.method).__code__


class TensorForward(Replacement):
    """Stands for a `forward` of one tensor."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        _, self.keyword = inspect.signature(type(module).forward).parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(self.keyword)
        is_ours = self.active and len(args) + len(kwargs) == 1
        result = self.run(x) if is_ours and isinstance(x, Tensor) else None
        return self.original(*args, **kwargs) if result is None else result

    def run(self, x: Tensor) -> Tensor | None:
        """None leaves the call to the module's own method."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plan:
    """What a recognizer returns for a module that it has confirmed."""

    how: str
    replacements: tuple[Replacement, ...]


def is_replaced(module: nn.Module, method: str) -> bool:
    """Whether someone else has given this instance a method other than its class's."""
    own = vars(module).get(_slot(module, method))
    return not (own is None or isinstance(own, Replacement) or own == _bound(module, method))


def installed(module: nn.Module) -> tuple[Any, ...]:
    replacements: tuple[Any, ...] = module.__dict__.get(_INSTALLED, ())
    return replacements


def install(module: nn.Module, plan: Plan) -> None:
    uninstall(module)
    for replacement in plan.replacements:
        slot = _slot(module, replacement.method)
        replacement.shadowed, replacement.active = vars(module).get(slot), True
        vars(module)[slot] = replacement
    vars(module)[_INSTALLED] = plan.replacements


def uninstall(module: nn.Module) -> None:
    for replacement in vars(module).pop(_INSTALLED, ()):
        replacement.active = False  # for a wrapper that has since taken it out of our reach
        for slot in [name for name, value in vars(module).items() if value is replacement]:
            if replacement.shadowed is None and slot == replacement.method:
                del vars(module)[slot]
            else:
                vars(module)[slot] = replacement.shadowed or _bound(module, replacement.method)


def _slot(module: nn.Module, method: str) -> str:
    """accelerate's hook takes `forward` for itself, and calls `_old_forward`."""
    hooked = method == "forward" and vars(module).keys() >= {"_hf_hook", "_old_forward"}
    return "_old_forward" if hooked else method


def _bound(module: nn.Module, method: str) -> MethodType:
    return MethodType(getattr(type(module), method), module)
