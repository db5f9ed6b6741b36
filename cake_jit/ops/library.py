"""`torch.ops.cake_jit`, and when a call has to go through it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.compiler import is_compiling

_LIBRARY = torch.library.Library("cake_jit", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an op that has no gradient, and returns it."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    # Fake tensors use the Meta kernel. `register_fake` would also search every loaded module for
    # this file, which takes a tenth of a warm first call.
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.cake_jit, name).default


def is_observed() -> bool:
    """Whether a tracer, a mode or the profiler needs to see the op.

    Otherwise a call on plain tensors skips the dispatcher, which costs as much as the launch.
    """
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _profiler_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )
