"""Calls on real tensors. After the first of a kind and shape, the binding does the checking."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from cake_jit.ops.outputs import NO_BUFFERS
from cake_jit.ops.rms_norm.call import Inputs, Settings, check, form_of, outputs_of
from cake_jit.ops.rms_norm.views import readable, writable
from cake_jit.ops.scaling import rule_arguments
from cake_jit.routing.dispatch import load

_MAX_PLANS = 4096
_CPU_PARTS = 64
_COLUMNS_AN_SM = 16384  # of the weight's gradient, that backward's CTAs hold between them
_CTAS_AN_SM = 4  # at most


class _Plan:
    """What calls with the same settings, shape, dtypes and device have in common."""

    def __init__(self, settings: Settings, inputs: Inputs, backward: bool) -> None:
        x, (form, options) = inputs[0], form_of(settings, inputs, backward)
        self.binding, self.on_cpu = load(form, x.device, x.shape[-1], **options), x.is_cpu
        self.scalars: tuple[object, ...] = (float(settings.eps), float(settings.weight_offset))
        if backward:
            self.workspace_shape = workspace_shape(x)
        else:
            self.scalars += rule_arguments(*settings[-3:])
        if settings.format is not None:
            self.complete = outputs_of(settings, x).on(x.device).complete


_plans: dict[tuple[object, ...], _Plan] = {}


def workspace_shape(x: Tensor) -> tuple[int, int]:
    """A part of the weight's gradient for every CTA that can be resident, or task of the CPU."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    if not x.is_cuda:
        return _CPU_PARTS, width
    each = min(max(_COLUMNS_AN_SM // max(width, 1), 1), _CTAS_AN_SM)
    parts = each * torch.cuda.get_device_properties(x.device).multi_processor_count
    return max(min(parts, rows), 1), width


def _plan(settings: Settings, inputs: Inputs, out: object, backward: bool) -> _Plan:
    x, residual, weight, scale = inputs
    kinds = (residual is None, weight if weight is None else weight.dtype, scale is None, backward)
    key = (settings, x.shape, x.dtype, x.device, kinds)
    if (plan := _plans.get(key)) is None:
        check(settings, inputs, out)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(settings, inputs, backward)
    if plan.on_cpu:
        torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread
    return plan


def forward(
    settings: Settings, inputs: Inputs, out: Any = None, sum_out: Tensor | None = None
) -> tuple[Any, Tensor | None]:
    """The result, which is a `Quantized` if there is a format, and the sum if there is one."""
    x = inputs[0]
    try:
        plan = _plan(settings, inputs, out, False)
        total = None if inputs[1] is None else writable(sum_out, inputs, out)
        if settings.format is None:
            result: Any = writable(out, inputs, total)
            written: Any = (result, None)
        else:
            result = plan.complete(NO_BUFFERS if out is None else out)
            written = result[::2]
        if result is not out and out is not None and settings.format is None:
            check(settings, inputs, out)
        plan.binding(*readable(inputs, written, total), *plan.scalars, *written, total)
    except Exception:
        try:
            check(settings, inputs, out)  # names the cause, where the failure may not
        except (TypeError, ValueError) as cause:
            raise cause from None
        raise
    if inputs[3] is not None and 0 in x.shape[:-1]:  # no kernel ran to copy the given scale
        result.row_scales.copy_(inputs[3].detach().reshape(1, 1))
    if out is not None and settings.format is None:
        result = _deliver(result, out)
    elif out is not None:
        _increment_version(written)
    return result, total if sum_out is None or total is None else _deliver(total, sum_out)


def _deliver(result: Tensor, out: Tensor) -> Tensor:
    if result is out:
        _increment_version((out,))  # so that autograd notices the write
        return out
    return out.copy_(result)


def backward(
    settings: Settings, inputs: Inputs, grad: Tensor, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and of the weight. The residual's place holds the sum's gradient."""
    x, _, weight, _ = inputs
    plan, of_x = _plan(settings, inputs, None, True), x.new_empty(x.shape)
    workspace = of_weight = None
    if weight is not None and needs_weight:
        workspace = x.new_empty(plan.workspace_shape, dtype=torch.float32)
        of_weight = weight.new_empty(weight.shape)
    plan.binding(*readable((*inputs[:3], grad)), *plan.scalars, workspace, of_x, of_weight)
    return of_x, of_weight
