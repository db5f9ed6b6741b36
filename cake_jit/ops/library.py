"""`torch.ops.cake_jit`, and when a call has to go through it."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _are_functorch_transforms_active,
    _dispatch_tls_local_include_set,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._library.autograd import Info, make_autograd_impl
from torch.compiler import is_dynamo_compiling

from cake_jit.ops.guards import skip_own_guards

_LIBRARY = torch.library.Library("cake_jit", "FRAGMENT")
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
# What a thread adds to every call. Any other key stands for a tracer or for functionalization.
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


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
    op = getattr(torch.ops.cake_jit, name).default
    op._op = _with_shortcut(op._op, op._schema, kernel)
    return op


def set_gradient(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    _LIBRARY.impl(op, make_autograd_impl(op, Info(backward, save)), "Autograd", with_keyset=True)


def _with_shortcut(
    dispatch: Callable[..., Any], schema: torch.FunctionSchema, kernel: Callable[..., Any]
) -> Callable[..., Any]:
    """Inductor's code calls the op, and the dispatcher would only box and unbox the arguments.

    That code stays as it is, so its caches and exported programs need nothing more than the op.
    """
    positional = [each for each in schema.arguments if not each.kwarg_only]
    is_tensor = ["Tensor" in str(each.type) for each in positional]

    def call(*arguments: Any, **keywords: Any) -> Any:
        if (
            not (torch.is_grad_enabled() or keywords)
            and len(arguments) == len(is_tensor)
            and is_direct(tuple(compress(arguments, is_tensor)))
            and not _dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
        ):
            return kernel(*arguments)
        return dispatch(*arguments, **keywords)

    return call


def is_direct(tensors: tuple[Any, ...], hide_from_profiler: bool = False) -> bool:
    """Whether a call can skip the dispatcher, which costs as much as the launch.

    It cannot if a tracer, a mode or a subclass must see the op, or the first tensor has no data.
    """
    if is_dynamo_compiling():
        skip_own_guards()
        return False
    return not (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or not _PLAIN.issuperset(map(type, tensors))
        or tensors[0] is None
        or tensors[0].is_meta
        or (_profiler_enabled() and not hide_from_profiler)
    )
