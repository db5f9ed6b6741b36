"""The same calls through `torch.ops.cake_jit`.

Each function has a functional op, and an `_out` op that fills buffers.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.ops import library
from cake_jit.ops.gated_act import eager
from cake_jit.ops.gated_act.call import INPUT_NAMES, Call, Inputs, Settings
from cake_jit.ops.outputs import NO_BUFFERS, Buffers, new_empties
from cake_jit.quantized import Quantized

_ADJUSTMENTS = ("gate_scale", "alpha", "limit", "up_offset")

_GATED = "Tensor x, Tensor? up, Tensor? row_weights"
_GRAD = "Tensor grad_output"
_EXPERTS = "Tensor? counts, Tensor? expert_ends, int expert_alignment"
_ACTIVATION = (
    "str activation, float gate_scale, float alpha, float? limit, float up_offset, "
    "bool interleaved, bool match_eager"
)
_FORMAT = "Tensor? scale, str format, str? scale_layout, float amax_floor, bool pow2_scales"
_SIDES = "bool rowwise, bool colwise"
_BUFFERS = (
    "Tensor(a!)? row_output, Tensor(b!)? col_output, Tensor(c!)? row_scales, Tensor(d!)? col_scales"
)


class Signature:
    """Turns a call into an op's arguments, and back."""

    def __init__(self, function: str, *groups: str) -> None:
        self.function, self.text = function, ", ".join(groups)
        self.names = [each.split()[1].replace("gated_input", "x") for each in self.text.split(",")]

    def pack(self, call: Call) -> list[Any]:
        named: dict[str, Any] = dict(zip(INPUT_NAMES, call.inputs, strict=True))
        named.update(dict(zip(Settings._fields, call.settings, strict=True)))
        named.update({name: getattr(call.activation, name) for name in _ADJUSTMENTS})
        named["activation"] = call.activation.kind
        return [named[name] for name in self.names]

    def unpack(self, arguments: Sequence[Any]) -> tuple[Settings, Inputs]:
        named = dict(zip(self.names, arguments, strict=False))
        inputs: Any = tuple(named.pop(name, None) for name in INPUT_NAMES)
        if "activation" in named:
            adjustments = {name: named.pop(name) for name in _ADJUSTMENTS}
            named["activation"] = Activation(named["activation"], **adjustments)
        return Settings(self.function, **named), inputs

    def define(
        self, suffix: str, rest: str, kernel: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        """Both functions take the settings, the inputs, and the arguments in `rest`."""

        def unpacking(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *given: function(*self.unpack(given), *given[len(self.names) :])

        schema = f"{self.function}{suffix}({self.text}{rest}"
        has_gradient = self.function + suffix == "gated_act"
        return library.define(schema, unpacking(kernel), unpacking(fake), has_gradient)


# With no format


def _activate_fake(settings: Settings, inputs: Inputs) -> Tensor:
    return inputs[0].new_empty(Call(settings, inputs).result_shape())


def _activate_into(settings: Settings, inputs: Inputs, out: Tensor) -> None:
    eager.activate(settings, inputs, out)


def _activate_into_fake(settings: Settings, inputs: Inputs, out: Tensor) -> None:
    Call(settings, inputs).check_out(out)


def _gradients_fake(settings: Settings, inputs: Inputs) -> list[Tensor]:
    x, up, _, row_weights = Call(settings, inputs).inputs[:4]
    return [each.new_empty(each.shape) for each in (x, up, row_weights) if each is not None]


FORWARD = Signature("gated_act", _GATED, _EXPERTS, _ACTIVATION)
_BACKWARD = Signature("gated_act_backward", _GRAD, _GATED, _EXPERTS, _ACTIVATION)
FORWARD_OP = FORWARD.define("", ") -> Tensor", eager.activate, _activate_fake)
_INTO_OP = FORWARD.define("_out", ", Tensor(a!) out) -> ()", _activate_into, _activate_into_fake)
_BACKWARD_OP = _BACKWARD.define("", ") -> Tensor[]", eager.gradients, _gradients_fake)


def activate(settings: Settings, inputs: Inputs, out: Tensor | None = None) -> Tensor:
    call = Call(settings, inputs)
    if out is None:
        result: Tensor = FORWARD_OP(*FORWARD.pack(call))
        return result
    call.check_out(out)
    _INTO_OP(*FORWARD.pack(call), out)
    return out


def gradients(settings: Settings, inputs: Inputs) -> list[Tensor]:
    return list(_BACKWARD_OP(*_BACKWARD.pack(Call(settings, inputs))))


# Quantizers


def _quantize(settings: Settings, inputs: Inputs, *sides: bool) -> tuple[Tensor, ...]:
    result = eager.quantize(_with_sides(settings, *sides), inputs, None)
    # An op's results must be its own, and eager calls share the zero-size ones.
    return tuple(each if sides[i % 2] else each.new_empty(0) for i, each in enumerate(result))


def _quantize_fake(settings: Settings, inputs: Inputs, *sides: bool) -> tuple[Tensor, ...]:
    outputs = Call(_with_sides(settings, *sides), inputs).outputs()
    return tuple(outputs.complete(NO_BUFFERS, *new_empties(inputs[0], outputs.scale_dtype)))


def _quantize_into(settings: Settings, inputs: Inputs, *out: Tensor | None) -> None:
    eager.quantize(_with_sides(settings, *_sides_of(out)), inputs, out[:4], *out[4:])


def _quantize_into_fake(settings: Settings, inputs: Inputs, *out: Tensor | None) -> None:
    Call(_with_sides(settings, *_sides_of(out)), inputs).check_out(out[:4])


def _with_sides(settings: Settings, rowwise: bool, colwise: bool) -> Settings:
    return settings._replace(rowwise=rowwise, colwise=colwise)


def _sides_of(out: Buffers) -> tuple[bool, bool]:
    given = [buffer is not None for buffer in out]
    if given[:2] != given[2:4]:
        raise ValueError("a side's output and scales must both be tensors or both be None")
    return given[0], given[1]


class _Quantizer:
    def __init__(self, function: str, *groups: str) -> None:
        self.signature = signature = Signature(function, *groups)
        self.sums_rows = function == "gated_act_quantize_backward"
        buffers = _BUFFERS + (", Tensor(e!)? row_weights_grad" if self.sums_rows else "")
        results = "(Tensor, Tensor, Tensor, Tensor)"
        self.functional = signature.define(
            "", f", {_SIDES}) -> {results}", _quantize, _quantize_fake
        )
        self.into = signature.define(
            "_out", f", {buffers}) -> ()", _quantize_into, _quantize_into_fake
        )


_QUANTIZERS = {
    function: _Quantizer(function, *groups)
    for function, *groups in [
        ("quantize", "Tensor x", _EXPERTS, _FORMAT),
        ("gated_act_quantize", _GATED, _EXPERTS, _ACTIVATION, _FORMAT),
        ("gated_act_quantize_backward", _GRAD, _GATED, _EXPERTS, _ACTIVATION, _FORMAT),
        ("silu_and_mul_mxfp8_quantize", "Tensor gated_input"),
        ("silu_and_mul_mxfp8_quantize_backward", "Tensor gated_input", _GRAD),
    ]
}


def quantize(
    settings: Settings, inputs: Inputs, out: Buffers | None, weights_grad: Tensor | None = None
) -> Quantized:
    call, op = Call(settings, inputs), _QUANTIZERS[settings.function]
    call.check_out(out)
    call.check_row_weights_grad(weights_grad)
    arguments, outputs = op.signature.pack(call), call.outputs()
    if out is None and weights_grad is None:
        return Quantized(*op.functional(*arguments, outputs.rowwise, outputs.colwise))
    more = [weights_grad] if op.sums_rows else []
    return outputs.fill(out, inputs[0], lambda buffers: op.into(*arguments, *buffers, *more))
