"""Gated activations and FP8 quantization, apart or fused. docs/api.md describes the arguments."""

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.formats import AMAX_FLOOR
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.ops.derivatives import refuse_tangents
from cake_jit.ops.gated_act import eager, registered
from cake_jit.ops.gated_act.autograd import GatedAct
from cake_jit.ops.gated_act.call import Inputs, Settings, checked_alignment, plain_inputs
from cake_jit.ops.library import is_direct
from cake_jit.ops.outputs import Buffers
from cake_jit.quantized import Quantized
from cake_jit.scalars import as_number

_SEQUENCES = (tuple, list)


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
    refuse_tangents("gated_act", x, up, row_weights)
    if row_weights is not None:
        row_weights = _as_float32(row_weights)
    if expert_ends is not None:
        expert_alignment = checked_alignment(expert_alignment)
    settings = Settings("gated_act", activation, interleaved, match_eager, expert_alignment)
    inputs = (x, up, None, row_weights, counts, expert_ends, None)
    direct = is_direct((x, up, row_weights, counts, expert_ends, out))
    if any_requires_grad(x, up, row_weights, out):
        if out is not None:
            raise ValueError("out cannot be used when a tensor requires grad; use torch.no_grad()")
        if direct:
            result: Tensor = GatedAct.apply(settings, *inputs)  # type: ignore[no-untyped-call]
            return result
    return (eager.activate if direct else registered.activate)(settings, inputs, out)


def gated_act_quantize(
    x: Tensor,
    up: Tensor | None = None,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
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
    if expert_ends is not None:
        expert_alignment = checked_alignment(expert_alignment)
    gating = (activation, interleaved, match_eager, expert_alignment)
    amax_floor = as_number("amax_floor", amax_floor)
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales)
    inputs = (x, up, None, _as_float32(row_weights), counts, expert_ends, scale)
    return _quantize(Settings("gated_act_quantize", *(gating + scaling)), inputs, out)


def gated_act_quantize_backward(
    x: Tensor,
    up: Tensor | None = None,
    *,
    grad_output: Tensor,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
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
    if expert_ends is not None:
        expert_alignment = checked_alignment(expert_alignment)
    gating = (activation, interleaved, match_eager, expert_alignment)
    amax_floor = as_number("amax_floor", amax_floor)
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales)
    inputs = (x, up, grad_output, _as_float32(row_weights), counts, expert_ends, scale)
    settings = Settings("gated_act_quantize_backward", *(gating + scaling))
    return _quantize(settings, inputs, out, row_weights_grad)


def quantize(
    x: Tensor,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    out: Buffers | None = None,
) -> Quantized:
    """E4M3 codes and their scales. They have no gradient.

    Args:
        x: BF16, FP16 or FP32 `[..., M, K]`.
        format: `"mxfp8"`, `"fp8_block"`, `"fp8_block_2d"`, `"fp8_row"` or `"fp8_tensor"`.
        scale_layout: By default, the one that PyTorch's scaled matrix product reads.
        rowwise: Quantize in blocks along each row.
        colwise: Quantize in blocks along each column.
        amax_floor: The least maximum that an FP32 scale is made for.
        pow2_scales: Round FP32 scales up to powers of two.
        scale: For `"fp8_tensor"`: a float32 tensor on the device.
        counts: As in `gated_act`. Padding has zero scales, and each expert has its own outputs.
        expert_ends: As in `gated_act`.
        expert_alignment: As in `gated_act`.
        out: Buffers laid out as the result. Those that are `None` are allocated.
    """
    amax_floor = as_number("amax_floor", amax_floor)
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales)
    if expert_ends is not None:
        expert_alignment = checked_alignment(expert_alignment)
    settings = Settings("quantize", "silu", False, False, expert_alignment, *scaling)
    return _quantize(settings, (x, None, None, None, counts, expert_ends, scale), out)


def silu_and_mul_mxfp8_quantize(
    gated_input: Tensor, *, rowwise: bool = True, colwise: bool = False, out: Buffers | None = None
) -> Quantized:
    """Quantizes silu(gate) * up to MXFP8, under FlashInfer's name.

    `gated_input` is BF16 `[..., M, 2K]`, and K is a multiple of 32. The other arguments are those
    of `quantize`.
    """
    return _mxfp8(_MXFP8_FORWARD[bool(rowwise), bool(colwise)], gated_input, None, out)


def silu_and_mul_mxfp8_quantize_backward(
    gated_input: Tensor,
    grad_output: Tensor,
    *,
    rowwise: bool = True,
    colwise: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """Quantizes the gradient of silu(gate) * up with respect to `gated_input` to MXFP8.

    `grad_output` is BF16 `[..., M, K]` and the codes are `[M, 2K]`. The other arguments are those
    of `silu_and_mul_mxfp8_quantize`.
    """
    return _mxfp8(_MXFP8_BACKWARD[bool(rowwise), bool(colwise)], gated_input, grad_output, out)


# Made once, since making them would show in a call's host time.
_MXFP8_FORWARD, _MXFP8_BACKWARD = (
    {
        (row, col): Settings(name, rowwise=row, colwise=col)
        for row in (False, True)
        for col in (False, True)
    }
    for name in ("silu_and_mul_mxfp8_quantize", "silu_and_mul_mxfp8_quantize_backward")
)


def _mxfp8(settings: Settings, x: Tensor, grad: Tensor | None, out: Buffers | None) -> Quantized:
    if is_direct((x, grad, *out) if isinstance(out, _SEQUENCES) else (x, grad)):
        return eager.quantize_plain(settings, x, grad, out)
    return registered.quantize(settings, plain_inputs(x, grad), out)


def _quantize(
    settings: Settings, inputs: Inputs, out: Buffers | None, weights_grad: Tensor | None = None
) -> Quantized:
    buffers = out if isinstance(out, _SEQUENCES) else ()
    direct = is_direct((*inputs, *buffers, weights_grad))
    return (eager.quantize if direct else registered.quantize)(settings, inputs, out, weights_grad)


def _as_float32(weights: Tensor | None) -> Tensor | None:
    is_16_bit = isinstance(weights, Tensor) and weights.dtype in (torch.bfloat16, torch.float16)
    return weights.float() if weights is not None and is_16_bit else weights
