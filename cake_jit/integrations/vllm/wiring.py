"""Whether a module passes tensors between its children just as the usual code does.

Both run on a copy of the module whose children only note what they are given. So nothing needs
weights, a device or the other ranks, and a model that computes anything more is found out.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cake_jit.errors import Refusal, reraise_interrupt
from cake_jit.integrations.vllm.host import expect_parameters

TOKENS = 5


class Opaque:
    """A value that a module may hand on, but not look into."""


def blank(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def expect_wiring(
    module: Any, usual: Callable[..., Any], inputs: tuple[Any, ...], results: Mapping[str, Any]
) -> None:
    """`usual` is a `forward`, and `results` has what each child that it calls returns."""
    name, own = type(module).__name__, getattr(module.forward, "__func__", None)
    if own is None or module._forward_hooks or module._forward_pre_hooks:
        raise Refusal(f"{name} is wrapped or hooked")
    expect_parameters(own, usual)
    try:
        is_alike = _trace(module, own, inputs, results) == _trace(module, usual, inputs, results)
    except Exception as error:
        reraise_interrupt(error)
        is_alike = False
    if not is_alike:
        raise Refusal(f"{name} does more than pass on tensors between {', '.join(results)}")


class _ViewsOnly(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if not op.is_view:
            raise NotImplementedError(op)
        return op(*args, **(keywords or {}))


def _trace(
    module: Any, forward: Callable[..., Any], inputs: tuple[Any, ...], results: Mapping[str, Any]
) -> list[Any]:
    """Each child's name with its arguments, and then what is returned."""
    calls: list[Any] = []

    def stand_in(name: str) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            calls.append((name, tree_map(_identity, tree_leaves((args, keywords)))))
            return results[name]

        call.__name__ = name
        return call

    double = copy.copy(module)
    vars(double)["_modules"] = {name: stand_in(name) for name in module._modules}
    with _ViewsOnly():  # type: ignore[no-untyped-call]
        returned = forward(double, *inputs)
    return [*calls, tree_map(_identity, returned)]


def _identity(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value.untyped_storage()), value.storage_offset(), value.shape, value.stride()
    return value.__name__ if callable(value) else value
