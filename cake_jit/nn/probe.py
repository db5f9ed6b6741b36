"""Runs a module's code to learn what it does, with none of its weights or hooks."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from cake_jit.errors import Refusal
from cake_jit.nn.install import is_replaced
from cake_jit.nn.isolation import isolated

_DEVICES = ("cpu", "cuda")


def parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def expect_one_argument(module: nn.Module) -> None:
    if len(names := parameters(module)) != 1:
        raise Refusal(f"its forward takes ({', '.join(names)}), not one tensor")


def expect_own(module: nn.Module, *methods: str) -> None:
    for method in methods:
        if is_replaced(module, method):
            raise Refusal(f"its {method} was already replaced")


def expect_forward_of(module: nn.Module, cls: type[nn.Module]) -> None:
    """For one of PyTorch's classes, whose code needs no probe."""
    own = type(module)
    if not issubclass(own, cls) or own.forward is not cls.forward:
        raise Refusal(f"it is a {own.__module__}.{own.__name__}, which has its own forward")
    expect_own(module, "forward")


def settings_of(module: nn.Module) -> tuple[tuple[str, object], ...]:
    """Its numbers and words, by name. Layers that have the same need be probed only once."""
    return tuple(
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and name != "training" and name[0] != "_"
    )


def stand_in(module: nn.Module, training: bool, **attributes: object) -> Any:
    """A copy with the module's class and settings, but no tensors, hooks or replaced methods."""
    return _stand_in(module, "", training, attributes)


def _stand_in(module: nn.Module, path: str, training: bool, attributes: dict[str, object]) -> Any:
    double = object.__new__(type(module))
    nn.Module.__init__(double)
    tensors = {**module._buffers, **dict(module._parameters.items())}
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif name not in vars(double) and not callable(getattr(type(module), name, None)):
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, double)
            vars(double)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    double._buffers = _Withheld(path, {name: each is not None for name, each in tensors.items()})
    for name, child in module._modules.items():
        if name in attributes:
            continue
        if child is not None and is_replaced(child, "forward"):
            raise Refusal(f"the forward of its {name} was already replaced")
        double._modules[name] = (
            None if child is None else _stand_in(child, f"{path}{name}.", training, {})
        )
    # A stand-in's calls skip global hooks too.
    vars(double).update(attributes, training=training, _call_impl=double.forward)
    return double


class _Withheld(dict[str, Any]):
    """A stand-in's tensors. A module is refused if it reads one, and not for having it."""

    def __init__(self, path: str, exists: dict[str, bool]) -> None:
        super().__init__(dict.fromkeys(exists))
        self._path, self._exists = path, exists

    def __getitem__(self, name: str) -> None:
        if self._exists[name]:
            raise Refusal(f"it has {self._path}{name}, which the kernels do not take")


def trace(
    module: nn.Module, method: str, opaque: tuple[str, ...] = (), tensors: tuple[str, ...] = ()
) -> fx.Graph:
    """The steps of a method of one tensor. Each `opaque` child is one step, of `call_module`.

    The method may read the attributes named in `tensors`.
    """
    training, inference = (_trace(module, method, opaque, tensors, mode) for mode in (True, False))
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
