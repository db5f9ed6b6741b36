"""What any call of the family is made of, and the checks that name a bad argument."""

from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit import formats
from cake_jit.formats import AMAX_FLOOR
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import (
    FLOATS,
    expect_device,
    expect_flags,
    expect_like,
    expect_number,
    expect_supported_device,
    expect_tensor,
    refuse_shape,
)
from cake_jit.ops.outputs import Outputs
from cake_jit.ops.scaling import check_given_scale, check_rule

MAX_WIDTH = 2**21  # kMaxCols of problem.h
_FLAGS = ("round_before_weight", "round_sum", "pow2_scales")

# x, residual, weight and scale, in the binding's order.
Inputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Settings(NamedTuple):
    """A call's arguments but for its tensors, as they were given."""

    eps: float
    weight_offset: float
    round_before_weight: bool
    round_sum: bool = True
    format: str | None = None
    scale_layout: str | None = None
    amax_floor: float = AMAX_FLOOR
    pow2_scales: bool = False


def check(settings: Settings, inputs: Inputs, out: object = None) -> None:
    x, residual, weight, scale = inputs
    expect_supported_device("x", expect_tensor("x", x, *FLOATS))
    if x.dim() < 1 + (settings.format is not None):
        raise refuse_shape(
            "x", x, "at least " + ("2 dimensions" if settings.format else "1 dimension")
        )
    if x.shape[-1] > MAX_WIDTH:
        raise refuse_shape("x", x, "at most 2^21 columns")
    if residual is not None:
        expect_like("residual", residual, x, x.shape)
    if weight is not None:
        expect_tensor("weight", weight, *dict.fromkeys([x.dtype, torch.float32]))
        expect_device("weight", weight, x.device)
        if weight.shape != x.shape[-1:]:
            raise refuse_shape("weight", weight, f"shape [{x.shape[-1]}]")
    elif settings.weight_offset:
        raise ValueError("weight_offset needs a weight, got None")
    expect_flags(**{name: getattr(settings, name) for name in _FLAGS})
    expect_number("eps", settings.eps, 0, 1e30)
    expect_number("weight_offset", settings.weight_offset, -1e30, 1e30)

    if settings.format is None:
        if out is not None:
            expect_like("out", out, x, x.shape)
        return
    if settings.format == "fp8_block_2d":
        raise ValueError(
            "a norm offers the formats mxfp8, fp8_block, fp8_row and fp8_tensor, got 'fp8_block_2d'"
        )
    layout = formats.layout_of(settings.format, settings.scale_layout)
    check_rule(settings.format, layout, settings.amax_floor, settings.pow2_scales)
    check_given_scale(settings.format, scale, x.device)
    if out is not None:
        outputs_of(settings, x).check(out, x.device)


def outputs_of(settings: Settings, x: Tensor) -> Outputs:
    format = str(settings.format)
    return Outputs(x.shape, format, formats.layout_of(format, settings.scale_layout), True, False)


def form_of(settings: Settings, inputs: Inputs, backward: bool) -> tuple[str, dict[str, Value]]:
    """And its options."""
    x, residual, weight, _ = inputs
    words = ["add" * (residual is not None), settings.format, "bwd" if backward else "fwd"]
    narrow = x.dtype != torch.float32
    options: dict[str, Value] = {
        "dtype": FLOATS[x.dtype],
        "weight": "none" if weight is None else "same" if weight.dtype == x.dtype else "fp32",
        "round_before_weight": bool(settings.round_before_weight) and narrow,
    }
    if residual is not None and not backward:
        options["round_sum"] = bool(settings.round_sum) or not narrow
    return "rms_norm." + "_".join(filter(None, words)), options
