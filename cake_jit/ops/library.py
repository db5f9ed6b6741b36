"""`torch.ops.cake_jit`, and when a call has to go through it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    _after_autograd_keyset,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._library.autograd import Info, make_autograd_impl
from torch.compiler import is_dynamo_compiling

_LIBRARY = torch.library.Library("cake_jit", "FRAGMENT")
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_BACKENDS = (DispatchKey.CUDA, DispatchKey.CPU)


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], has_gradient: bool = False
) -> Any:
    """Registers an op and returns it. One that has a gradient needs `set_gradient` next."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    if not has_gradient:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    # Fake tensors use the Meta kernel. `register_fake` would also search every loaded module for
    # this file, which takes a tenth of a warm first call.
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.cake_jit, name).default


def set_gradient(
    op: Any, kernel: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> None:
    """As `register_autograd`, but a compiled graph's calls are dispatched only once."""
    recorded = make_autograd_impl(op, Info(backward, save))

    def dispatch(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled() or not _leads_to_kernel(keys):
            return recorded(keys, *arguments, **keywords)
        return kernel(*arguments, **keywords)

    _LIBRARY.impl(op, dispatch, "Autograd", with_keyset=True)


def _leads_to_kernel(keys: Any) -> bool:
    return (keys & _after_autograd_keyset).highestPriorityTypeId() in _BACKENDS


def is_direct(tensors: tuple[Any, ...], hide_from_profiler: bool = False) -> bool:
    """Whether a call can skip the dispatcher, which costs as much as the launch.

    It cannot if a tracer, a mode or a subclass must see the op, or the first tensor has no data.
    """
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or not _PLAIN.issuperset(map(type, tensors))
        or tensors[0] is None
        or tensors[0].is_meta
        or (_profiler_enabled() and not hide_from_profiler)
    )
