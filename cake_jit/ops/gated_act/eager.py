"""Calls on real tensors. After the first of a kind and shape, the binding does the checking."""

import re
from typing import NoReturn

import torch
from torch import Tensor
from torch._C import _increment_version

from cake_jit.formats import ceil_div
from cake_jit.ops.arguments import as_rows
from cake_jit.ops.gated_act.call import Call, Inputs, Settings, input_name, plain_inputs
from cake_jit.ops.outputs import NO_BUFFERS, Buffers
from cake_jit.quantized import Quantized
from cake_jit.routing.dispatch import load

_MAX_PLANS = 4096
_SUM_COLS = 32  # kSumCols of problem.h


class _Plan:
    """What calls with the same settings, shape, dtype and device have in common."""

    def __init__(self, call: Call) -> None:
        x = call.inputs[0]
        self.binding = load(call.form(), x.device, call.size(), **call.options())
        self.scalars, self.shape, self.on_cpu = call.scalars(), call.result_shape(), x.is_cpu
        self.workspace_shape = workspace_shape(call)
        if call.quantizes:
            outputs = call.outputs()
            self.complete = outputs.on(x.device).complete
            self.no_others = (None, None, None, None, *self.scalars, None)  # up to the workspace
            both = outputs.rowwise and outputs.colwise
            self.written = None if both else slice(outputs.colwise, None, 2)


_plans: dict[tuple[object, ...], _Plan] = {}


def workspace_shape(call: Call) -> tuple[int, int]:
    cols = call.gates * (2 if call.settings.interleaved else 1)
    return call.inputs[0].shape[:-1].numel(), ceil_div(cols, _SUM_COLS)


def _plan(settings: Settings, inputs: Inputs, out: object, weights_grad: Tensor | None) -> _Plan:
    x, up, _, weights, counts, ends, _ = inputs
    key = (
        settings,
        x.shape,
        x.dtype,
        x.device,
        up is None,
        weights is None,
        counts is None,
        ends is None,
    )
    if (plan := _plans.get(key)) is None:
        call = _checked(settings, inputs, out, weights_grad)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(call)
    if plan.on_cpu:
        torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread
    return plan


def _checked(settings: Settings, inputs: Inputs, out: object, weights_grad: Tensor | None) -> Call:
    call = Call(settings, inputs)
    call.check_out(out)
    call.check_row_weights_grad(weights_grad)
    return call


def _dense(inputs: Inputs) -> tuple[Tensor | None, ...]:
    for tensor in inputs:
        if tensor is not None and (not tensor.is_contiguous() or tensor.is_neg()):
            matrices = [t if t is None else as_rows(t) for t in inputs[:3]]
            return *matrices, *(
                t if t is None else t.resolve_neg().contiguous() for t in inputs[3:]
            )
    return inputs


def _explain(
    error: Exception, settings: Settings, inputs: Inputs, out: object, weights_grad: Tensor | None
) -> NoReturn:
    """Names the cause, where the failure may not."""
    try:
        _checked(settings, inputs, out, weights_grad)
    except (TypeError, ValueError) as cause:
        raise cause from None
    if type(error) is ValueError and input_name(settings) != "x":
        raise ValueError(re.sub(r"\bx\b", input_name(settings), str(error))) from None
    raise error


def activate(settings: Settings, inputs: Inputs, out: Tensor | None = None) -> Tensor:
    try:
        plan = _plan(settings, inputs, out, None)
        result = inputs[0].new_empty(plan.shape) if out is None else out
        plan.binding(*_dense(inputs), *plan.scalars, None, result, None, None, None, None)
    except Exception as error:
        _explain(error, settings, inputs, out, None)
    if out is not None:
        _increment_version((out,))  # so that autograd notices the write
    return result


def gradients(settings: Settings, inputs: Inputs) -> list[Tensor]:
    """Those of x, of up and of row_weights, for the ones that were given."""
    x, up, _, weights = inputs[:4]
    try:
        plan = _plan(settings, inputs, None, None)
        of_x, of_up = x.new_empty(x.shape), None if up is None else x.new_empty(x.shape)
        of_weights = None if weights is None else weights.new_empty(weights.shape)
        workspace = None if weights is None else weights.new_empty(plan.workspace_shape)
        plan.binding(*_dense(inputs), *plan.scalars, workspace, of_x, of_up, None, None, of_weights)
    except Exception as error:
        _explain(error, settings, inputs, None, None)
    return [each for each in (of_x, of_up, of_weights) if each is not None]


def recompute(settings: Settings, inputs: Inputs) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradients of x and of up, and the activation again. For other ops, which have checked."""
    (x, up, grad), plan = inputs[:3], _plan(settings, inputs, None, None)
    assert grad is not None
    of_x, of_up = x.new_empty(x.shape), None if up is None else x.new_empty(x.shape)
    results = of_x, of_up, x.new_empty(grad.shape)
    plan.binding(*_dense(inputs), *plan.scalars, None, *results, None, None)
    return results


def quantize(
    settings: Settings, inputs: Inputs, out: Buffers | None, weights_grad: Tensor | None = None
) -> Quantized:
    try:
        plan = _plan(settings, inputs, out, weights_grad)
        result = plan.complete(NO_BUFFERS if out is None else out)
        workspace = None if weights_grad is None else weights_grad.new_empty(plan.workspace_shape)
        plan.binding(*_dense(inputs), *plan.scalars, workspace, *result, weights_grad)
    except Exception as error:
        _explain(error, settings, inputs, out, weights_grad)
    if out is not None:
        _increment_version(result if plan.written is None else result[plan.written])
    if weights_grad is not None:
        _increment_version((weights_grad,))
    if inputs[6] is not None and not inputs[0].numel():  # no kernel ran to copy the given scale
        result.row_scales.view(-1).copy_(inputs[6].detach().flatten())
    return result


def quantize_plain(
    settings: Settings, x: Tensor, grad: Tensor | None, out: Buffers | None
) -> Quantized:
    """`quantize` in less host time, for constant settings that allow no other tensor or dtype."""
    try:
        key = (id(settings), x.shape, x.get_device())
        if (plan := _plans.get(key)) is None:
            plan = _plans[key] = _plan(settings, plain_inputs(x, grad), out, None)
        if plan.on_cpu:
            torch.get_num_threads()
        result = plan.complete(NO_BUFFERS if out is None else out)
        if not x.is_contiguous() or x.is_neg():
            x = as_rows(x)
        if grad is not None and (not grad.is_contiguous() or grad.is_neg()):
            grad = as_rows(grad)
        plan.binding(x, None, grad, *plan.no_others, *result, None)
    except Exception as error:
        _explain(error, settings, plain_inputs(x, grad), out, None)
    if out is not None:
        _increment_version(result if plan.written is None else result[plan.written])
    return result
