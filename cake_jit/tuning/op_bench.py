"""Times a public op as a user calls it, beside the floor and its peers."""

import functools
import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_compiler
from torch.utils._pytree import tree_leaves, tree_map

from cake_jit.jit.family import Value
from cake_jit.ops.benchmark import BACKWARD, BOTH, FORWARD, Benchmark
from cake_jit.ops.workload import Function, Shape, normals, spell_shape
from cake_jit.tuning import bench, timer
from cake_jit.tuning.ledger import OURS, Measurement
from cake_jit.tuning.peers import Peers

_CPU_ROWS = 32
_FLOPS_OVER_FORWARD = {FORWARD: 1, BACKWARD: 2, BOTH: 3}


class OpSubject:
    """One pass of a benchmark, on a device."""

    def __init__(self, benchmark: Benchmark, pass_: str, device: torch.device) -> None:
        self._benchmark, self._pass, self.device = benchmark, pass_, device
        self.operation = benchmark.op.__name__
        options = {"pass": pass_, **benchmark.options}
        if benchmark.case:
            options["case"] = benchmark.case
        self.options = {n: v if isinstance(v, Value) else str(v) for n, v in options.items()}

    def shapes(self, for_tuning: bool = False) -> list[Shape]:
        shapes = list(self._benchmark.shapes)
        rows, *rest = shapes[0]
        return shapes if self.device.type == "cuda" else [(min(rows, _CPU_ROWS), *rest)]

    def bench(self, shape: Shape, rounds: int, peers: Peers) -> list[Measurement]:
        """Each peer's measurement, then ours."""
        benchmark, like = self._benchmark, self._benchmark.shapes[0]
        if len(shape) != len(like):
            raise ValueError(f"shape must be like {spell_shape(like)}, got {spell_shape(shape)}")
        inputs = benchmark.inputs(normals(self.device, torch.bfloat16), *shape)

        def op(*tensors: Tensor) -> Any:
            return benchmark.op(**dict(zip(inputs, tensors, strict=True)), **benchmark.options)

        bind = functools.partial(Pass, self._pass, inputs, benchmark.constants)
        ours = bind(op)
        flops = benchmark.flops(*shape) if benchmark.flops else 0
        # A compiled backward can be repeated only if it leaves its saved tensors alone.
        with autograd_compiler.patch(donated_buffer=self._pass != BACKWARD):
            return measure(
                peers.calls(benchmark.peers, bind) | {OURS: ours},
                shape,
                self.device,
                rounds,
                ours.bytes_moved() - (benchmark.unread(**inputs) if benchmark.unread else 0),
                operation=self.operation,
                options=self.options,
                flops=flops * _FLOPS_OVER_FORWARD[self._pass] or None,
            )


def measure(
    calls: Mapping[str, timer.Call],
    shape: Shape,
    device: torch.device,
    rounds: int,
    bytes_moved: int | None = None,
    **fields: Any,
) -> list[Measurement]:
    """The time and memory of each `Pass`, by implementation. Ours is the last."""
    passes = list(calls.values())
    if bytes_moved is None:
        floor, timings = None, timer.time_calls(passes, device, rounds)
    else:
        floor, timings = timer.time_with_floor(passes, bytes_moved, device, rounds)
    memories = [_memory(each, device) for each in passes]
    fields |= {"workload": spell_shape(shape), "size": math.prod(shape), "bytes": bytes_moved}
    return bench.with_speedups(
        bench.timed(device, timing, floor, implementation=name, **fields, **memory)
        for name, timing, memory in zip(calls, timings, memories, strict=True)
    )


class Pass:
    """Runs one pass of a function, on its own copy of the inputs."""

    def __init__(
        self, name: str, inputs: Mapping[str, Any], constants: Sequence[str], function: Function
    ) -> None:
        self._name, self._function = name, function
        self._inputs = tree_map(torch.clone, list(inputs.values()))
        self._leaves = {
            key: each.requires_grad_()
            for key, each in zip(inputs, self._inputs, strict=True)
            if name != FORWARD and key not in constants
            if torch.is_tensor(each) and each.is_floating_point()
        }
        self._outputs = self.forward()
        self._grads = [] if name == FORWARD else _upstream(self._outputs)

    def first_results(self) -> dict[str, Tensor]:
        """The outputs, and each input's gradient under its name. Ask before any other call."""
        results = {f"output {i}": each.detach() for i, each in enumerate(self._outputs)}
        if self._leaves:
            results.update(zip(self._leaves, self._backward(self._outputs), strict=True))
        return results

    def forward(self) -> list[Tensor]:
        return [each for each in tree_leaves(self._function(*self._inputs)) if each is not None]

    def __call__(self) -> Sequence[Tensor]:
        if self._name == FORWARD:
            return self.forward()
        return self._backward(self._outputs if self._name == BACKWARD else self.forward())

    def _backward(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        leaves, again = list(self._leaves.values()), self._name == BACKWARD
        return torch.autograd.grad(outputs, leaves, self._grads, retain_graph=again)

    def bytes_moved(self) -> int:
        """Each input, output and gradient once."""
        outputs = self._outputs if self._name == BOTH else []
        tensors = tree_leaves([self._inputs, outputs, self._grads, self()])
        return sum(each.nbytes for each in tensors if each is not None)


def _upstream(outputs: Sequence[Tensor]) -> list[Any]:
    """The same values for every implementation, each in its own layout. That of a loss is 1."""
    device = outputs[0].device
    generator = torch.Generator(device).manual_seed(1)
    draw = functools.partial(torch.randn, dtype=torch.bfloat16, device=device, generator=generator)
    return [torch.empty_like(y).copy_(draw(y.shape)) if y.dim() else None for y in outputs]


def _memory(call: Any, device: torch.device) -> dict[str, int]:
    if device.type != "cuda":
        return {}
    gc.disable()  # another's garbage, freed meanwhile, would count against the call's memory
    try:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        peak = torch.cuda.max_memory_allocated(device) - before
        before = torch.cuda.memory_allocated(device)
        outputs = call.forward()
        held = torch.cuda.memory_allocated(device) - before
        del outputs
    finally:
        gc.enable()
    return {"peak_bytes": peak, "held_bytes": max(held, 0)}
