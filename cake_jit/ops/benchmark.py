"""What a family lists in its `BENCHMARKS`, so that `cake-jit bench --op` times its public ops."""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cake_jit.ops.workload import Function, Shape

FORWARD, BACKWARD, BOTH = "forward", "backward", "forward+backward"


class Benchmark(NamedTuple):
    """`op(**inputs(normal, *shape), **options)`, with all its launches."""

    op: Function
    inputs: Callable[..., Mapping[str, Any]]  # tensors or tuples; `normal(*size)` draws BF16
    shapes: Sequence[Shape]  # the cheapest first
    passes: Sequence[str] = (FORWARD,)
    options: Mapping[str, Any] = {}
    peers: Mapping[str, Function] = {}  # each takes the inputs in order, without the options
    flops: Callable[..., int] | None = None  # of forward, from a shape; backward has twice as many
    constants: Sequence[str] = ()  # the float inputs that have no gradient
    unread: Callable[..., int] | None = None  # from the inputs, their bytes that no floor counts
    case: str = ""  # tells it from a benchmark that differs only in its inputs


def external(name: str) -> Function:
    """A peer's "module:function", which is imported when it is called."""
    return lambda *args, **keywords: pkgutil.resolve_name(name)(*args, **keywords)


def compiled(function: Function, dynamic: bool = False) -> Function:
    """`torch.compile`, put off until the first call, since importing it takes seconds."""
    compile = functools.cache(lambda: torch.compile(function, dynamic=dynamic))
    return lambda *args: compile()(*args)
