"""What `bench_liger.py` needs to know of one kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cake_jit.ops.benchmark import external
from cake_jit.ops.workload import Function, Shape

# Llama-3-8B, which is the default model of Liger's benchmarks.
HIDDEN, INTERMEDIATE, CLASSES, CONTEXT = 4096, 14336, 128256, 8192
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
LOSS_TOKENS = 4096  # of a kernel with a row of logits for each


class Kernel(NamedTuple):
    """Each function takes the inputs in order, and returns the same outputs."""

    inputs: Callable[..., dict[str, Any]]  # from `normal` and a shape, as a `Benchmark`'s
    shape: Shape
    tiny: Shape  # for a trial on the CPU
    ours: Function
    eager: Function
    liger: Function
    constants: Sequence[str] = ()  # the float inputs that have no gradient
    dtype: torch.dtype = torch.bfloat16
    for_liger: Callable[..., dict[str, Any]] = dict  # converts the inputs, which is not timed
    unchecked: Sequence[str] = ()  # the inputs whose gradient that conversion changes
    others: Mapping[str, Function] = {}  # more peers, which take our inputs
    note: str = ""  # stands beside Liger's time
    rounds: int = 50


def functional(name: str) -> Function:
    return external(f"liger_kernel.transformers.functional:liger_{name}")


def inputs_of(workloads, op: Function) -> Callable[..., dict[str, Any]]:
    """Those of the op's first benchmark in its family."""
    return next(each.inputs for each in workloads.BENCHMARKS if each.op is op)
