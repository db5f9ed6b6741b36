"""Replaces the methods of one module, and puts them back.

A patch is an attribute of the instance, so the class, the children and the state dict stay as they
were. What stands in a method's place is one function for the whole class, bound to the instance.
It finds the patch on the module that it is given. So layers share a compiled graph, and a copy, a
pickle or a replica runs with its own weights.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from cake_jit.nn import sharding
from cake_jit.nn.base import Patch

PATCHES = "_cake_jit_patches"
_REBINDER = "_cake_jit_rebinder"
_REPLICATE = "_replicate_for_data_parallel"


def bind(module: nn.Module, name: str) -> MethodType:
    """Of any callable but a real method, Dynamo would guard the identity in each layer."""
    return MethodType(_function(module, name), module)


def _function(module: nn.Module, name: str) -> Callable[..., Any]:
    cls: type = type(module)
    return _function_of_class(cls, name)


@functools.cache
def _function_of_class(cls: type, name: str) -> Callable[..., Any]:
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        patch = patches_of(module).get(name)
        if patch is None:  # a wrapper has kept this function beyond `unpatch`
            return getattr(type(module), name)(module, *args, **kwargs)
        return patch.call(module, *args, **kwargs)

    # Dynamo limits the graphs of each code object, so each class has its own, as it has unpatched.
    code = method.__code__.replace(co_name=name, co_qualname=f"{cls.__qualname__}.{name}")
    function = FunctionType(code, globals(), closure=method.__closure__)
    vars(function)["__signature__"] = inspect.signature(getattr(cls, name))
    return function


class _Rebinder:
    """Keeps the patches through a pickle, which stores a bound method as a name to look up.

    That lookup happens while the module is still empty, and would find the class's own method. So
    this comes earlier in the module's attributes, and as it loads, it puts ours there to be found.
    """

    def __init__(self, module: nn.Module, names: tuple[str, ...] = ()) -> None:
        self.module = module
        vars(module).update({name: bind(module, name) for name in names})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebinder, (self.module, tuple(_slots_of(self.module).values()))


class _Replicate(Patch):
    """A replica of `nn.DataParallel` starts with the original's attributes, and so its methods."""

    method = _REPLICATE

    def call(self, module: nn.Module) -> nn.Module:
        replica: nn.Module = self.original(module)
        vars(replica)[_REBINDER] = _Rebinder(replica)
        for slot, name in _slots_of(module).items():
            vars(replica)[slot] = bind(replica, name)
        return replica


def patches_of(module: nn.Module) -> dict[str, Patch]:
    """By the method that each replaces."""
    patches: dict[str, Patch] = module.__dict__.get(PATCHES, {})
    return patches


def patches_through_wrappers(module: nn.Module) -> dict[str, Patch]:
    """Those of FSDP, checkpointing and `torch.compile` pass attributes on, as they do arguments."""
    return getattr(module, PATCHES, {})


def is_replaced(module: nn.Module, method: str) -> bool:
    """Whether someone else has given this instance a method that may compute something else."""
    own = vars(module).get(_slot(module, method))
    if own is None or own == _bound(module, method) or _stands_for(own, module, method):
        return False
    return not (method == "forward" and has_hub_kernel(module))


def slot_within_split(module: nn.Module) -> CellType | None:
    """Where a patch goes if tensor parallelism is all that wraps the module's `forward`."""
    cell = sharding.local_forward(module)
    if cell and cell.cell_contents in (_bound(module, "forward"), bind(module, "forward")):
        return cell
    return None


def has_hub_kernel(module: nn.Module) -> bool:
    """The `kernels` package replaces a `forward` only by one that computes the same."""
    return "_kernel_repo" in module.__dict__


def install(module: nn.Module, patch: Patch) -> None:
    uninstall(module, patch.method)
    slot, method = _slot(module, patch.method), bind(module, patch.method)
    if slot == "forward" and (cell := slot_within_split(module)):
        cell.cell_contents = method  # it stays after `uninstall`, and then calls the class's
    else:
        patch.shadowed = vars(module).get(slot)
        patch.watch = weakref.ref(method, functools.partial(_note_replaced, module, patch))
        vars(module)[slot] = method
    register(module, patch)


def register(module: nn.Module, patch: Patch) -> None:
    """Has the method of that name that `bind` gave the module call `patch`."""
    vars(module)[PATCHES] = patches_of(module) | {patch.method: patch}
    vars(module).setdefault(_REBINDER, _Rebinder(module))
    for slot in _slots_of(module):
        vars(module)[slot] = vars(module).pop(slot)  # to come after the rebinder
    patch.attach(module)
    if _REPLICATE not in patches_of(module):
        install(module, _Replicate())


def uninstall(module: nn.Module, method: str) -> Patch | None:
    """Returns the patch that the method had."""
    others = dict(patches_of(module))
    patch = others.pop(method, None)
    if patch is None:
        return None
    patch.watch = None
    patch.detach(module)
    for slot, value in list(vars(module).items()):
        if _stands_for(value, module, method):
            if patch.shadowed is None and slot == method:
                del vars(module)[slot]
            else:
                vars(module)[slot] = patch.shadowed or _bound(module, method)
    vars(module)[PATCHES] = others
    if others.keys() == {_REPLICATE}:
        uninstall(module, _REPLICATE)
    elif not others:
        del vars(module)[PATCHES], vars(module)[_REBINDER]
    return patch


@contextlib.contextmanager
def lifted(modules: list[nn.Module]) -> Iterator[None]:
    """Takes the patch off each `forward` for a while, then puts it on top of what is there."""
    taken = [(module, uninstall(module, "forward")) for module in modules]
    try:
        yield
    finally:
        for module, patch in taken:
            if patch is not None:
                install(module, patch)


def _note_replaced(module: nn.Module, patch: Patch, _: object) -> None:
    """Runs when the method is freed. Whoever only wraps a method holds on to it."""
    if not _stands_for(vars(module).get(_slot(module, patch.method)), module, patch.method):
        patch.note(f"its {patch.method} was replaced after patch", "cake_jit no longer runs there")


def _stands_for(value: object, module: nn.Module, method: str) -> bool:
    is_method = isinstance(value, MethodType | functools.partial)  # as released.py loads one
    return is_method and getattr(value, "__func__", None) is _function(module, method)


def _slots_of(module: nn.Module) -> dict[str, str]:
    """The attributes that hold our methods, each with the name of the method that it replaces."""
    return {
        slot: method
        for slot, value in vars(module).items()
        for method in patches_of(module)
        if _stands_for(value, module, method)
    }


def _slot(module: nn.Module, method: str) -> str:
    """accelerate's hook takes `forward` for itself, and calls `_old_forward`."""
    hooked = method == "forward" and vars(module).keys() >= {"_hf_hook", "_old_forward"}
    return "_old_forward" if hooked else method


def _bound(module: nn.Module, method: str) -> MethodType:
    return MethodType(getattr(type(module), method), module)
