"""Runs a module's code to learn what it does, with none of its weights or hooks."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from cake_jit.nn.install import is_replaced

_DEVICES = ("cpu", "cuda")


class Refusal(Exception):
    """Why a module is left alone, as the report words it."""


def parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def expect_one_argument(module: nn.Module) -> None:
    if len(names := parameters(module)) != 1:
        raise Refusal(f"its forward takes ({', '.join(names)}), not one tensor")


def stand_in(module: nn.Module, training: bool, **attributes: object) -> Any:
    """A copy with the module's class and settings, but no tensors, hooks or replaced methods."""
    double = object.__new__(type(module))
    nn.Module.__init__(double)
    for name, value in vars(module).items():
        overrides = callable(getattr(type(module), name, None))
        if name in vars(double) or overrides or isinstance(value, Tensor):
            continue
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, double)
        vars(double)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    double._parameters.update(
        {name: None for name, each in module._parameters.items() if each is None}
    )
    for name, child in module._modules.items():
        if name not in attributes:
            if child is not None and is_replaced(child, "forward"):
                raise Refusal(f"the forward of its {name} was already replaced")
            double._modules[name] = None if child is None else stand_in(child, training)
    # A stand-in's calls skip global hooks too.
    vars(double).update(attributes, training=training, _call_impl=double.forward)
    return double


@contextlib.contextmanager
def isolated(double: nn.Module) -> Iterator[None]:
    """Runs a stand-in on the CPU. Any failure, random draw or change of state is a refusal."""
    draws, torch_draws, state = random.getstate(), torch.get_rng_state(), _state(double)
    try:
        with torch.device("cpu"):
            yield
        if random.getstate() != draws or not torch.get_rng_state().equal(torch_draws):
            raise Refusal("it draws random numbers")
        if _state(double) != state:
            raise Refusal("it keeps state between calls")
    except Refusal:
        raise
    except fx.proxy.TraceError as error:
        raise Refusal("its steps depend on its input") from error
    except Exception as error:  # the code is the model's, and may raise anything
        cause = str(error).partition("\n")[0]
        raise Refusal(f"it could not be probed ({type(error).__name__}: {cause})") from error
    finally:
        random.setstate(draws)
        torch.set_rng_state(torch_draws)


def trace(
    module: nn.Module, method: str, opaque: tuple[str, ...] = (), tensors: tuple[str, ...] = ()
) -> fx.Graph:
    """The steps of a method of one tensor. Each `opaque` child is one step, of `call_module`.

    The method may read the attributes named in `tensors`.
    """
    training, inference = (_trace(module, method, opaque, tensors, mode) for mode in (True, False))
    if any("dropout" in step_name(node) for node in training.nodes):
        raise Refusal("it has dropout")
    if str(training) != str(inference):
        raise Refusal("its steps differ between training and inference")
    return training


def step_name(node: fx.Node) -> str:
    """The same for `a * b`, `torch.mul(a, b)` and `a.mul_(b)`."""
    return str(getattr(node.target, "__name__", node.target)).strip("_")


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Unlike `fx.symbolic_trace`, it patches nothing that another thread could see."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.modes = _modes()

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self.modes:
            raise Refusal("it has its own backward, or switches gradients or autocast")
        return super().create_node(*args, **kwargs)

    def create_proxy(self, *args: Any, **kwargs: Any) -> Any:
        """Halves are a real tuple, which any code can unpack."""
        proxy: Any = super().create_proxy(*args, **kwargs)
        is_halves = step_name(proxy.node) == "chunk" and proxy.node.args[1:2] == (2,)
        return (proxy[0], proxy[1]) if is_halves else proxy

    def layer(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.create_proxy("call_module", name, args, kwargs)


def _trace(
    module: nn.Module,
    method: str,
    opaque: tuple[str, ...],
    tensors: tuple[str, ...],
    training: bool,
) -> fx.Graph:
    with _switched(training):
        tracer = _Tracer()
        layers = {name: tracer.layer(name) for name in opaque}
        weights = {name: tracer.create_proxy("get_attr", name, (), {}) for name in tensors}
        double = stand_in(module, training, **layers, **weights)
        with isolated(double):
            result = getattr(double, method)(tracer.create_proxy("placeholder", "x", (), {}))
    if not isinstance(result, fx.Proxy):
        raise Refusal("it does not return one tensor")
    tracer.graph.output(result.node)
    return tracer.graph


def _modes() -> list[bool]:
    return [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _DEVICES)]


@contextlib.contextmanager
def _switched(on: bool) -> Iterator[None]:
    """Gradients and autocast. `torch.autocast` would warn of a missing GPU."""
    before = {device: torch.is_autocast_enabled(device) for device in _DEVICES}
    try:
        for device in _DEVICES:
            torch.set_autocast_enabled(device, on)
        with torch.set_grad_enabled(on):
            yield
    finally:
        for device, was in before.items():
            torch.set_autocast_enabled(device, was)


def _state(double: nn.Module) -> list[object]:
    """Changes when an attribute is assigned, or a container grows."""
    return [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else None)
        for each in double.modules()
        for name, value in vars(each).items()
    ]
