"""Lets a layer's last addition share a launch with the norm that the next layer starts with.

A layer still returns the sum alone. The norm of it waits here, and only for as long as the model
around the layers runs. The next norm takes it if it is given that very tensor, unchanged.
"""

import itertools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cake_jit.nn.base import Patch
from cake_jit.nn.plain import device_type


class _Waiting(NamedTuple):
    norm: nn.Module
    total: Tensor
    state: tuple[object, ...]
    result: Tensor


class _Running(threading.local):
    following: dict[nn.Module, nn.Module] = {}  # noqa: RUF012
    waiting: _Waiting | None = None


_running = _Running()


class StackPatch(Patch):
    """Of the module that holds the layers. `last_norm` is the one that follows them, if any."""

    method = "_call_impl"  # around `forward`, which the loss may have a patch for

    def __init__(self, layers: str, last_norm: str | None) -> None:
        super().__init__()
        self.layers, self.last_norm = layers, last_norm

    def call(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        layers = None if is_dynamo_compiling() else model._modules.get(self.layers)
        if layers is None:
            return self.original(model, *args, **kwargs)
        order: list[Any] = [*layers._modules.values(), model._modules.get(self.last_norm or "")]
        outer, _running.following = _running.following, dict(itertools.pairwise(order))
        try:
            return self.original(model, *args, **kwargs)
        finally:
            _running.following, _running.waiting = outer, None


def following(layer: nn.Module) -> nn.Module | None:
    """The layer or the norm that should run next, if anything may be handed to it."""
    if is_dynamo_compiling() or _is_in_checkpoint():
        return None
    return _running.following.get(layer)


def leave(norm: nn.Module, total: Tensor, result: Tensor) -> None:
    _running.waiting = _Waiting(norm, total, _state(total), result)


def take(norm: nn.Module, x: Tensor) -> Tensor | None:
    """`norm(x)`, if the layer before has left it."""
    if is_dynamo_compiling():
        return None
    waiting = _running.waiting
    if waiting is None or waiting.norm is not norm:
        return None
    _running.waiting = None
    is_valid = waiting.total is x and waiting.state == _state(x) and not _is_in_checkpoint()
    return waiting.result if is_valid else None


def _state(total: Tensor) -> tuple[object, ...]:
    return total._version, torch.is_grad_enabled(), torch.is_autocast_enabled(device_type(total))


def _is_in_checkpoint() -> bool:
    """Its recomputation runs alone, and must save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
