"""Runs a planned op on real tensors. After the first call of a kind, only the binding checks."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _increment_version
from torch._prims_common import make_contiguous_strides_for
from torch.autograd import forward_ad

from cake_jit.ops import views
from cake_jit.ops.launch import Buffers, Launch, Output, Planner
from cake_jit.ops.library import is_direct
from cake_jit.routing.dispatch import load

_MAX_PLANS = 4096
Kept = TypeVar("Kept")


class Plan:
    """A launch that is ready for its device: all that is left is to allocate and to call."""

    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.binding = load(launch.form, device, launch.size, rows=launch.rows, **launch.options)
        self.scalars, self.outputs, self.after = launch.scalars, launch.outputs, launch.after
        self.gpu = device.index if device.type == "cuda" else None
        self.allocators = [_allocator(each, device) for each in launch.outputs]
        self.workspace = launch.workspace and _allocator(launch.workspace(), device)
        self.written = [i for i, each in enumerate(launch.outputs) if each and each.is_written]
        self.reads_views = False  # it has been seen to take its strided inputs as they are


# Each kind of call's `Plan`, or what a caller has prepared for it.
_plans: dict[tuple[object, ...], Any] = {}


def recall(key: tuple[object, ...]) -> Any:
    return _plans.get(key)


def remember(key: tuple[object, ...], value: Kept) -> Kept:
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = value
    return value


def kind_of(tensors: tuple[Any, ...]) -> tuple[object, ...] | None:
    """All that a check or a plan can see of a call, but for its settings. None if not direct."""
    if not is_direct(tensors) or forward_ad._current_level >= 0:
        return None
    autocast = torch.is_autocast_enabled("cuda" if tensors[0].is_cuda else "cpu")
    kind: list[object] = [torch.is_grad_enabled(), autocast]
    for x in tensors:
        if x is None:
            kind.append(None)
        elif x.is_nested or x.layout is not torch.strided or x.is_neg():
            return None
        else:
            kind += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
    return tuple(kind)


def _allocator(output: Output | None, device: torch.device) -> Callable[[], Any]:
    """Inductor's, which takes a third of `torch.empty`'s time. It uses the current device."""
    if output is None:
        return type(None)
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    strides = output.strides or make_contiguous_strides_for(output.shape)
    return functools.partial(empty, output.shape, strides, output.dtype)


class Eager:
    """`strided` is as for `Op`, and `buffers` names the entries of `out`."""

    def __init__(self, plan: Planner, strided: Mapping[str, int], buffers: Sequence[str]) -> None:
        signature = plan.signature
        self._plan, self._count = plan, len(signature.tensors)
        self._has_settings = any(each.fields for each in signature.parameters)
        self._input_levels = [strided.get(signature.names[i], 0) for i in signature.tensors]
        self._buffer_levels = {
            i: strided[each] for i, each in enumerate(buffers) if each in strided
        }

    def run(self, args: tuple[Any, ...], out: Buffers = ()) -> list[Any]:
        """It is one function because each further call would show in the host time."""
        count = self._count
        inputs: Sequence[Any] = args[:count]
        try:
            # The key holds all that the plan may have read. It has the types since True == 1.0.
            settings = args[count] + args[count + 1 :] if self._has_settings else args[count:]
            key, is_dense = [self, inputs[0].get_device(), *settings, *map(type, settings)], True
            for tensor in inputs:
                if tensor is None:
                    key.append(None)
                else:
                    key += tensor.shape, tensor.dtype
                    if not tensor.is_contiguous() or tensor.is_neg():
                        key += tensor.stride(), tensor.is_neg()
                        is_dense = False
            plan = _plans.get(tuple(key)) or remember(tuple(key), self._new_plan(args, out))

            if plan.gpu is None:
                torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread
            elif plan.gpu != torch._C._cuda_getDevice():
                with torch.cuda.device(plan.gpu):
                    return self.run(args, out)

            if out:
                pairs = zip_longest(out, plan.allocators)
                results = [allocate() if given is None else given for given, allocate in pairs]
                copied = self._set_aside(plan, inputs, out, results) if self._buffer_levels else ()
            else:
                results = [allocate() for allocate in plan.allocators]
            if not is_dense and (out or not plan.reads_views):
                inputs = self._readable(inputs, results)
                plan.reads_views = all(map(operator.is_, inputs, args))
            scalars = plan.scalars if plan.workspace is None else (*plan.scalars, plan.workspace())
            plan.binding(*inputs, *scalars, *results)
        except Exception:
            self._name_the_cause(args, out)
            raise
        if plan.after is not None:
            plan.after(inputs, results)
        if out:
            _increment_version([results[i] for i in plan.written])  # so that autograd notices
            for i, buffer in copied:
                results[i] = buffer.copy_(results[i])
        return results

    def prepare(self, args: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], list[Any]]:
        """`run`, for these settings and tensors of this `kind_of`. It looks nothing up."""
        plan, count = self._new_plan(args), self._count
        binding, scalars, allocators, gpu = plan.binding, plan.scalars, plan.allocators, plan.gpu
        is_copied = any(map(operator.is_not, self._readable(args[:count], []), args))
        if is_copied or plan.workspace or plan.after:
            return self.run

        def run(args: tuple[Any, ...]) -> list[Any]:
            if gpu is None:
                torch.get_num_threads()
            elif gpu != torch._C._cuda_getDevice():
                return self.run(args)
            results = [allocate() for allocate in allocators]
            binding(*args[:count], *scalars, *results)
            return results

        return run

    def _new_plan(self, args: tuple[Any, ...], out: Buffers = ()) -> Plan:
        return Plan(self._plan(args, out), args[0].device)

    def _set_aside(
        self, plan: Plan, inputs: Sequence[Any], out: Buffers, results: list[Any]
    ) -> list[tuple[int, Tensor]]:
        """Replaces the buffers that the kernel cannot reach, which get a copy later."""
        copied = []
        for i, levels in self._buffer_levels.items():
            buffer, output = results[i], plan.outputs[i]
            if output is not None and not views.is_writable(buffer, levels, (*inputs, *out)):
                output.check(buffer, inputs[0].device)
                results[i] = plan.allocators[i]()
                copied.append((i, buffer))
        return copied

    def _readable(self, inputs: Sequence[Any], results: list[Any]) -> list[Tensor | None]:
        return [
            None if tensor is None else views.readable(tensor, levels, results)
            for tensor, levels in zip(inputs, self._input_levels, strict=True)
        ]

    def _name_the_cause(self, args: tuple[Any, ...], out: Buffers) -> None:
        """A failure on a warm call may come from anywhere, so the checks run again."""
        try:
            self._plan(args, out)
        except (TypeError, ValueError) as cause:
            raise cause from None
