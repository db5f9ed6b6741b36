"""The same calls through `torch.ops.cake_jit`."""

from typing import Any

from torch import Tensor

from cake_jit.ops import library
from cake_jit.ops.outputs import NO_BUFFERS, new_empties
from cake_jit.ops.rms_norm import eager
from cake_jit.ops.rms_norm.call import Inputs, Settings, check, outputs_of
from cake_jit.quantized import Quantized

_INPUTS = "Tensor? x, Tensor? residual, Tensor? weight, Tensor? scale"
_SETTINGS = (
    "float eps, float weight_offset, bool round_before_weight, bool round_sum, str? format, "
    "str? scale_layout, float amax_floor, bool pow2_scales"
)
ARGUMENTS = 4 + len(Settings._fields)


def unpack(arguments: tuple[Any, ...]) -> tuple[Settings, Inputs]:
    return Settings(*arguments[4:ARGUMENTS]), arguments[:4]


def _listed(result: Tensor | Quantized, total: Tensor | None) -> list[Tensor]:
    """The result, or codes and scales, and then the sum if there is one."""
    return [
        *([result] if isinstance(result, Tensor) else result[::2]),
        *([] if total is None else [total]),
    ]


def _functional(*arguments: Any) -> list[Tensor]:
    return _listed(*eager.forward(*unpack(arguments)))


def _functional_fake(*arguments: Any) -> list[Tensor]:
    settings, (x, residual, *_) = unpack(arguments)
    check(*unpack(arguments))
    total = None if residual is None else x.new_empty(x.shape)
    if settings.format is None:
        return _listed(x.new_empty(x.shape), total)
    outputs = outputs_of(settings, x)
    return _listed(outputs.complete(NO_BUFFERS, *new_empties(x, outputs.scale_dtype)), total)


def _mutating(*arguments: Any) -> None:
    """An input that is None lies in the buffer that replaces it."""
    (settings, (x, residual, *rest)), (out, scales, total) = (
        unpack(arguments),
        arguments[ARGUMENTS:],
    )
    inputs = (out if x is None else x, total if residual is None else residual, rest[0], rest[1])
    eager.forward(settings, inputs, out if scales is None else (out, None, scales, None), total)


def _backward(*arguments: Any) -> list[Tensor]:
    return _listed(*eager.backward(*unpack(arguments), *arguments[ARGUMENTS:]))


def _backward_fake(*arguments: Any) -> list[Tensor]:
    x, weight, needs_weight = arguments[0], arguments[2], arguments[-1]
    return _listed(x.new_empty(x.shape), weight.new_empty(weight.shape) if needs_weight else None)


_CALL = f"{_INPUTS}, {_SETTINGS}"
_BUFFERS = "Tensor(a!) out, Tensor(b!)? scales, Tensor(c!)? sum"
FORWARD_OP = library.define(
    f"rms_norm({_CALL}) -> Tensor[]", _functional, _functional_fake, has_gradient=True
)
_QUANTIZE_OP = library.define(
    f"rms_norm_quantize({_CALL}) -> Tensor[]", _functional, _functional_fake
)
_INTO_OP = library.define(f"rms_norm_out({_CALL}, {_BUFFERS}) -> ()", _mutating, lambda *_: None)
_BACKWARD_OP = library.define(
    f"rms_norm_backward({_CALL}, Tensor grad, bool needs_weight) -> Tensor[]",
    _backward,
    _backward_fake,
)


def forward(
    settings: Settings, inputs: Inputs, out: Any = None, sum_out: Tensor | None = None
) -> tuple[Any, Tensor | None]:
    check(settings, inputs, out)
    x, residual = inputs[:2]
    if out is None and sum_out is None:
        results = (FORWARD_OP if settings.format is None else _QUANTIZE_OP)(*inputs, *settings)
        total = None if residual is None else results[-1]
        if settings.format is None:
            return results[0], total
        codes, scales = results[:2]
        return Quantized(codes, codes.new_empty(0), scales, scales.new_empty(0)), total

    total = x.new_empty(x.shape) if sum_out is None and residual is not None else sum_out
    read = (None if out is x else x, None if sum_out is not None else residual, *inputs[2:])
    if settings.format is None:
        _INTO_OP(*read, *settings, out, None, total)
        return out, total
    outputs = outputs_of(settings, x)
    return outputs.fill(out, x, lambda q: _INTO_OP(*read, *settings, q[0], q[2], total)), total


def backward(
    settings: Settings, inputs: Inputs, grad: Tensor, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    results = _BACKWARD_OP(*inputs, *settings, grad, needs_weight)
    return results[0], results[1] if needs_weight else None
