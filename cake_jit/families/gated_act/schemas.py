"""The schemas of the family's torch ops. They were released in an order that is not the plan's."""

from typing import Any

from cake_jit.ops.launch import Buffers
from cake_jit.ops.signature import ACTIVATION
from cake_jit.ops.traced import Schema

_GRAD = "Tensor grad_output"
_EXPERTS = "Tensor? counts, Tensor? expert_ends, int expert_alignment"
_GATED = (
    f"Tensor x, Tensor? up, Tensor? row_weights, {_EXPERTS}, {ACTIVATION}, "
    "bool interleaved, bool match_eager"
)
_FORMAT = "Tensor? scale, str format, str? scale_layout, float amax_floor, bool pow2_scales"


def _implied(out: Buffers) -> dict[str, Any]:
    """A side is enabled if it has buffers."""
    given = [buffer is not None for buffer in out]
    if given[:2] != given[2:4]:
        raise ValueError("a side's output and scales must both be tensors or both be None")
    return {"rowwise": given[0], "colwise": given[1], "sums_rows": any(given[4:])}


def _quantizer(arguments: str) -> Schema:
    with_sides = f"{arguments}, bool rowwise, bool colwise"
    return Schema(
        with_sides, "(Tensor, Tensor, Tensor, Tensor)", arguments, _implied, {"pad_to": 1}
    )


ACTIVATE = Schema(_GATED, "Tensor")
BACKWARD = Schema(f"{_GRAD}, {_GATED}")
QUANTIZE = _quantizer(f"Tensor x, {_EXPERTS}, {_FORMAT}")
ACTIVATE_QUANTIZE = _quantizer(f"{_GATED}, {_FORMAT}")
BACKWARD_QUANTIZE = _quantizer(f"{_GRAD}, {_GATED}, {_FORMAT}")
SILU_MXFP8 = _quantizer("Tensor gated_input")
SILU_MXFP8_BACKWARD = _quantizer(f"Tensor gated_input, {_GRAD}")

_UNGATED = f"Tensor x, Tensor? row_weights, {_EXPERTS}, {ACTIVATION}, bool match_eager"
ACT = Schema(_UNGATED, "Tensor")
ACT_BACKWARD = Schema(f"{_GRAD}, {_UNGATED}")
ACT_QUANTIZE = _quantizer(f"{_UNGATED}, {_FORMAT}")
ACT_BACKWARD_QUANTIZE = _quantizer(f"{_GRAD}, {_UNGATED}, {_FORMAT}")
