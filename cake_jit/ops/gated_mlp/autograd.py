"""`gated_mlp` for autograd: a function for eager calls, and `torch.ops.cake_jit` for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.ops import library
from cake_jit.ops.derivatives import refuse_second_order
from cake_jit.ops.gated_mlp import passes
from cake_jit.ops.gated_mlp.call import Needs, Settings, Weights

_CALL = (
    "Tensor x, Tensor gate_weight, Tensor? up_weight, Tensor down_weight, Tensor? gate_bias, "
    "Tensor? up_bias, Tensor? down_bias, str activation, float gate_scale, float alpha, "
    "float? limit, float up_offset, bool match_eager, str precision, bool recompute"
)
_TENSORS, _ARGUMENTS = len(Needs._fields), _CALL.count(",") + 1


def pack(x: Tensor, weights: Weights, settings: Settings) -> list[Any]:
    by = settings.activation
    return [x, *weights, by.kind, by.gate_scale, by.alpha, by.limit, by.up_offset, *settings[1:]]


def _unpack(arguments: Sequence[Any]) -> tuple[Tensor, Weights, Settings]:
    kind, gate_scale, alpha, limit, up_offset, *rest = arguments[_TENSORS:_ARGUMENTS]
    by = Activation(kind, gate_scale=gate_scale, alpha=alpha, limit=limit, up_offset=up_offset)
    return arguments[0], Weights(*arguments[1:_TENSORS]), Settings(by, *rest)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, projected = passes.forward(*_unpack(arguments), keep=arguments[-1])
    return out, out.new_empty(0) if projected is None else projected


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weights, settings = _unpack(arguments)
    out = x.new_empty(*x.shape[:-1], weights.down_weight.shape[0])
    return out, passes.new_projected(x, weights, settings, keep=arguments[-1])


def _backward(*arguments: Any) -> list[Tensor]:
    projected, grad, needs = arguments[_ARGUMENTS:]
    found = passes.backward(*_unpack(arguments), projected, grad, Needs(*needs))
    # An op's results may not share memory, as the halves of one product do.
    return [
        each if each.untyped_storage().nbytes() == each.nbytes else each.clone() for each in found
    ]


def _backward_fake(*arguments: Any) -> list[Tensor]:
    pairs = zip(arguments[:_TENSORS], arguments[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, needed in pairs if needed]


FORWARD_OP = library.define(
    f"gated_mlp({_CALL}, bool keep) -> (Tensor, Tensor)", _forward, _forward_fake, has_gradient=True
)
_BACKWARD_OP = library.define(
    f"gated_mlp_backward({_CALL}, Tensor? projected, Tensor grad, bool[] needs) -> Tensor[]",
    _backward,
    _backward_fake,
)


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    refuse_second_order("gated_mlp")
    projected, x, *tensors = ctx.saved_tensors
    weights, needs = Weights(*tensors), Needs(*ctx.needs_input_grad[:_TENSORS])
    if library.is_direct((x, grad, *tensors)):
        found = iter(passes.backward(x, weights, ctx.settings, projected, grad, needs))
    else:
        found = iter(_BACKWARD_OP(*pack(x, weights, ctx.settings), projected, grad, needs))
    return [next(found) if needed else None for needed in needs]


class GatedMlp(torch.autograd.Function):
    """Takes x, the weights and the settings."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        weights, ctx.settings = Weights(*rest[:-1]), rest[-1]
        out, projected = passes.forward(x, weights, ctx.settings, keep=not ctx.settings.recompute)
        ctx.save_for_backward(projected, x, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weights, ctx.settings = _unpack(inputs)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1] if inputs[-1] else None, x, *weights)


def _op_backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grad), *[None] * (_ARGUMENTS + 1 - _TENSORS)


library.set_gradient(FORWARD_OP, _op_backward, _keep)
