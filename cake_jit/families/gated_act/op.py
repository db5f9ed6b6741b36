"""Gated activations and quantization, apart or fused. See docs/activations.md."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.families.gated_act import plan, schemas
from cake_jit.families.gated_act.plan import Settings, plan_of
from cake_jit.formats import AMAX_FLOOR
from cake_jit.ops.launch import Buffers
from cake_jit.ops.op import Op
from cake_jit.ops.quantizing import as_quantized, four_buffers
from cake_jit.quantized import Quantized


def gated_act(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation | str = "silu",
    interleaved: bool = False,
    row_weights: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    match_eager: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """f(gate) * up, with gradients for `x`, `up` and `row_weights`.

    Args:
        x: BF16, FP16 or FP32 `[..., 2K]`: gate columns, then up. With `up`, just the gate.
        up: `[..., K]`, if it lies apart from the gate.
        activation: An `Activation`, or the name of its kind.
        interleaved: Whether `x` has the gate at even indices and up at odd ones.
        row_weights: `[...]` or `[..., 1]`. Multiplies each row of the result.
        counts: int32 `[experts]`, for `x` of `[experts, rows, 2K]`. Rows past an expert's count
            are padding: they are not read, their results not written, and their gradients zero.
        expert_ends: int32 `[experts]`, for 2-D `x` that is sorted by expert. An expert's rows end
            there, and start at the last one's end, rounded up to `expert_alignment`.
        expert_alignment: See `expert_ends`.
        match_eager: Round to `x`'s dtype wherever eager PyTorch would, rather than once.
        out: A contiguous buffer for the result, which then has no gradient.
    """
    inputs = (x, up, None, as_float32(row_weights), counts, expert_ends, None)
    settings = Settings(activation, interleaved, match_eager, expert_alignment)
    return ACTIVATE(*inputs, settings, out=() if out is None else (out,))[0]


def gated_act_quantize(
    x: Tensor,
    up: Tensor | None = None,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    activation: Activation | str = "silu",
    interleaved: bool = False,
    row_weights: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    match_eager: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """`quantize(gated_act(...))`, byte for byte, in one pass. The result has no gradient."""
    inputs = (x, up, None, as_float32(row_weights), counts, expert_ends, scale)
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales, pad_to)
    settings = Settings(activation, interleaved, match_eager, expert_alignment, *scaling)
    buffers = () if out is None else four_buffers(out)
    return as_quantized(ACTIVATE_QUANTIZE(*inputs, settings, out=buffers), out)


def gated_act_quantize_backward(
    x: Tensor,
    up: Tensor | None = None,
    *,
    grad_output: Tensor,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    activation: Activation | str = "silu",
    interleaved: bool = False,
    row_weights: Tensor | None = None,
    row_weights_grad: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    match_eager: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """Quantizes the gradients of gate and up, as `[..., 2K]`: side by side, or interleaved.

    `grad_output` is `[..., K]`. Unless interleaved, K is a multiple of the format's block.
    `row_weights_grad`, a float32 buffer shaped like `row_weights`, receives their gradient. The
    other arguments are those of `gated_act` and `quantize`.
    """
    inputs = (x, up, grad_output, as_float32(row_weights), counts, expert_ends, scale)
    sums_rows = row_weights_grad is not None
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales, pad_to)
    settings = Settings(activation, interleaved, match_eager, expert_alignment, *scaling, sums_rows)
    buffers = () if out is None else four_buffers(out)
    if row_weights_grad is not None:
        buffers = (*(buffers or [None] * 4), row_weights_grad)
    return as_quantized(BACKWARD_QUANTIZE(*inputs, settings, out=buffers), out)


def quantize(
    x: Tensor,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    out: Buffers | None = None,
) -> Quantized:
    """FP8 or FP4 codes and their scales. They have no gradient.

    Args:
        x: BF16, FP16 or FP32 `[..., M, K]`.
        format: `"mxfp8"`, `"fp8_block"`, `"fp8_block_2d"`, `"fp8_row"`, `"fp8_tensor"`,
            `"mxfp4"` or `"nvfp4"`.
        scale_layout: By default, the one that PyTorch's scaled GEMM reads.
        rowwise: Quantize in blocks along each row.
        colwise: Quantize in blocks along each column.
        pad_to: 16, 32, 64 or 128: the colwise side gets rows of zeros up to a multiple of it.
        amax_floor: The least maximum that an FP32 scale is made for.
        pow2_scales: Round FP32 scales up to powers of two.
        scale: A float32 tensor on the device: that of `"fp8_tensor"`, or NVFP4's global scale.
        counts: As in `gated_act`. Padding has zero scales, and each expert has its own outputs.
        expert_ends: As in `gated_act`.
        expert_alignment: As in `gated_act`.
        out: Buffers laid out as the result. Those that are `None` are allocated.
    """
    inputs = (x, None, None, None, counts, expert_ends, scale)
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales, pad_to)
    settings = Settings("silu", False, False, expert_alignment, *scaling)
    buffers = () if out is None else four_buffers(out)
    return as_quantized(QUANTIZE(*inputs, settings, out=buffers), out)


def silu_and_mul_mxfp8_quantize(
    gated_input: Tensor,
    *,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    out: Buffers | None = None,
) -> Quantized:
    """Quantizes silu(gate) * up to MXFP8, under FlashInfer's name.

    `gated_input` is BF16 `[..., M, 2K]`, and K is a multiple of 32. The other arguments are those
    of `quantize`.
    """
    buffers = () if out is None else four_buffers(out)
    try:
        results = _SILU_MXFP8(gated_input, bool(rowwise), bool(colwise), pad_to, out=buffers)
    except ValueError as error:
        raise _renamed(error) from None
    return as_quantized(results, out)


def silu_and_mul_mxfp8_quantize_backward(
    gated_input: Tensor,
    grad_output: Tensor,
    *,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    out: Buffers | None = None,
) -> Quantized:
    """Quantizes the gradient of silu(gate) * up with respect to `gated_input` to MXFP8.

    `grad_output` is BF16 `[..., M, K]` and the codes are `[M, 2K]`. The other arguments are those
    of `silu_and_mul_mxfp8_quantize`.
    """
    inputs, buffers = (gated_input, None, grad_output), () if out is None else four_buffers(out)
    try:
        results = _SILU_MXFP8_BACKWARD(*inputs, bool(rowwise), bool(colwise), pad_to, out=buffers)
    except ValueError as error:
        raise _renamed(error) from None
    return as_quantized(results, out)


def _renamed(error: ValueError) -> ValueError:
    """The binding knows `gated_input` as `x`."""
    return ValueError(re.sub(r"\bx\b", "gated_input", str(error)))


def as_float32(weights: Any) -> Any:
    is_16_bit = isinstance(weights, Tensor) and weights.dtype in (torch.bfloat16, torch.float16)
    return weights.float() if is_16_bit else weights


def save_inputs(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    *inputs, ctx.settings = args
    ctx.save_for_backward(*inputs)


def gradient_by(backward: Op, ctx: Any, grad: Tensor, *unused: None) -> dict[str, Tensor]:
    x, up, _, *others = ctx.saved_tensors
    x_grad, up_grad, _, _, weights_grad = backward(x, up, grad, *others, ctx.settings)
    return {"x": x_grad, "up": up_grad, "row_weights": weights_grad}


SIDES = [f"{name}?" for name in Quantized._fields]
_op = partial(Op, strided=dict.fromkeys(("x", "gated_input", "up", "grad_output"), 1))
BACKWARD = _op("gated_act_backward", plan_of("bwd", quantizes=False), schema=schemas.BACKWARD)
ACTIVATE = _op(
    "gated_act",
    plan_of("fwd", quantizes=False),
    save=save_inputs,
    backward=partial(gradient_by, BACKWARD),
    out=["out"],
    schema=schemas.ACTIVATE,
)
# The gradients of x and of up, and the activation again.
RECOMPUTE = _op("_gated_act_recompute", plan_of("recompute", quantizes=False))
QUANTIZE = _op("quantize", plan_of("quantize", quantizes=True), out=SIDES, schema=schemas.QUANTIZE)
ACTIVATE_QUANTIZE = _op(
    "gated_act_quantize",
    plan_of("fwd", quantizes=True),
    out=SIDES,
    schema=schemas.ACTIVATE_QUANTIZE,
)
BACKWARD_QUANTIZE = _op(
    "gated_act_quantize_backward",
    plan_of("bwd", quantizes=True),
    out=[*SIDES, "row_weights_grad?"],
    schema=schemas.BACKWARD_QUANTIZE,
)
_SILU_MXFP8 = _op(
    "silu_and_mul_mxfp8_quantize", plan.plan_silu_mxfp8, out=SIDES, schema=schemas.SILU_MXFP8
)
_SILU_MXFP8_BACKWARD = _op(
    "silu_and_mul_mxfp8_quantize_backward",
    plan.plan_silu_mxfp8_backward,
    out=SIDES,
    schema=schemas.SILU_MXFP8_BACKWARD,
)
