"""RMSNorm, alone or after a residual's addition, and quantized or not."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.families.rms_norm import grouped
from cake_jit.families.rms_norm.call import checked_numbers, dtype_of, options_of, workspace
from cake_jit.formats import AMAX_FLOOR, FORMATS, layout_of
from cake_jit.ops import arguments as check
from cake_jit.ops import quantizing
from cake_jit.ops.launch import Buffers, Launch, like
from cake_jit.ops.op import Op
from cake_jit.ops.traced import Schema
from cake_jit.ops.views import rows_of
from cake_jit.quantized import Quantized


class Settings(NamedTuple):
    eps: float
    weight_offset: float
    round_before_weight: bool
    round_sum: bool = True
    format: str | None = None
    scale_layout: str | None = None
    amax_floor: float = AMAX_FLOOR
    pow2_scales: bool = False


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    gate: Tensor | None = None,
    gate_first: bool = False,
    group_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), with gradients.

    Args:
        x: BF16, FP16 or FP32 `[..., width]`.
        weight: `[width]`, in `x`'s dtype or float32; or None.
        eps: Is added to the mean of the squares.
        weight_offset: 1 in Gemma.
        round_before_weight: Also round to `x`'s dtype before the weight, as Llama does.
        gate: Like `x`. Its SiLU multiplies the result, as in Qwen3-Next.
        gate_first: It multiplies `x` instead, as in Mamba-2.
        group_size: Normalize each run of that many columns apart.
        out: A buffer for the result, which then has no gradient. It may be `x`.
    """
    buffers = () if out is None else (out,)
    if gate is None and group_size is None and gate_first is False:
        settings = Settings(eps, weight_offset, round_before_weight)
        return NORM(x, None, weight, None, settings, out=buffers)[0]
    by_group = grouped.Settings(eps, weight_offset, round_before_weight, gate_first, group_size)
    return grouped.NORM(x, gate, weight, by_group, out=buffers)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    round_sum: bool = True,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and that sum, with gradients.

    `round_sum=False` normalizes the FP32 sum, as vLLM does, and not the rounded one that is
    returned. `inplace=True` leaves the result in `x` and the sum in `residual`, with no gradient.
    """
    check.expect_given("residual", residual)
    check.expect_flags(inplace=inplace)
    settings = Settings(eps, weight_offset, round_before_weight, round_sum)
    out = (x, None, residual) if inplace else ()
    result, _, total = NORM(x, residual, weight, None, settings, out=out, option="inplace=True")
    return result, total


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """`quantize(rms_norm(...))`, byte for byte, in one pass. It is rowwise, and has no gradient."""
    check.expect_given("format", format)
    scaling = (format, scale_layout, amax_floor, pow2_scales)
    settings = Settings(eps, weight_offset, round_before_weight, True, *scaling)
    buffers = () if out is None else quantizing.rowwise_buffers(out)
    codes, scales, _ = _QUANTIZE(x, None, weight, scale, settings, out=buffers)
    return quantizing.rowwise_quantized(codes, scales, out)


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    round_sum: bool = True,
    inplace: bool = False,
    out: Buffers | None = None,
) -> tuple[Quantized, Tensor]:
    """`add_rms_norm` with its result quantized, and no gradient. `inplace` is for the sum alone."""
    check.expect_given("residual", residual)
    check.expect_given("format", format)
    check.expect_flags(inplace=inplace)
    scaling = (format, scale_layout, amax_floor, pow2_scales)
    settings = Settings(eps, weight_offset, round_before_weight, round_sum, *scaling)
    buffers = () if out is None else quantizing.rowwise_buffers(out)
    if inplace:
        if check.any_requires_grad(residual):
            raise ValueError(
                "inplace=True cannot be used when residual requires grad; use torch.no_grad()"
            )
        buffers = (*(buffers or (None, None)), residual)
    codes, scales, total = _QUANTIZE(x, residual, weight, scale, settings, out=buffers)
    return quantizing.rowwise_quantized(codes, scales, out), total


def _plan(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    settings: Settings,
) -> Launch:
    eps, weight_offset, _, round_sum, format, layout, amax_floor, pow2_scales = settings
    numbers = checked_numbers(x, weight, eps, weight_offset, min_rank=1 if format is None else 2)
    form, options = "rms_norm.", options_of(x.dtype, dtype_of(weight), settings.round_before_weight)
    if residual is not None:
        check.expect_like("residual", residual, x, x.shape)
        form, options["round_sum"] = "rms_norm.add_", round_sum or x.dtype == torch.float32
    rows, width = rows_of(x), x.shape[-1]
    total = like("sum", residual)
    if format is None:
        outputs = [like("out", x), None, total]
        scalars: tuple[object, ...] = (*numbers, None, None, None)
        return Launch(f"{form}fwd", width, options, scalars, outputs, rows=rows)

    if format == "fp8_block_2d":
        raise ValueError("a norm's format must have blocks within a row, got 'fp8_block_2d'")
    scalars = (*numbers, *quantizing.checked_scaling(format, layout, amax_floor, pow2_scales))
    quantizing.check_given_scale(format, scale, x.device)
    codes, _, scales, _ = quantizing.quantized_outputs(x.shape, format, layout_of(format, layout))
    after = quantizing.copy_given_scale if FORMATS[format].is_given else None
    outputs = [codes, scales, total]
    return Launch(f"{form}{format}_fwd", width, options, scalars, outputs, after=after, rows=rows)


def _plan_backward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    grad: Tensor,
    settings: Settings,
    needs_weight: bool,
) -> Launch:
    """`x` is what was normalized, and `residual` is the gradient of the sum."""
    return Launch(
        "rms_norm.bwd" if residual is None else "rms_norm.add_bwd",
        x.shape[-1],
        options_of(x.dtype, dtype_of(weight), settings.round_before_weight),
        (float(settings.eps), float(settings.weight_offset)),
        [like("x_grad", x), like("weight_grad", weight) if needs_weight else None],
        workspace=partial(workspace, x, needs_weight),
        rows=rows_of(x),
    )


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    (x, residual, weight, _, ctx.settings), total = args, results[2]
    ctx.adds = residual is not None
    ctx.save_for_backward(total if ctx.adds else x, weight)


def _backward(ctx: Any, grad: Any, _: None, sum_grad: Any) -> dict[str, Tensor | None]:
    x_grad, weight_grad = sum_grad, None
    if grad is not None:
        x, weight = ctx.saved_tensors
        needs_weight = weight is not None and ctx.needs_input_grad[2]
        x_grad, weight_grad = BACKWARD(x, sum_grad, weight, grad, ctx.settings, needs_weight)
    return {"x": x_grad, "residual": x_grad if ctx.adds else None, "weight": weight_grad}


_STRIDED = {"x": 2, "residual": 2, "grad": 2, "sum": 2}
_forward = partial(
    Op, plan=_plan, out=("out", "scales?", "sum?"), in_place={"out": "x", "sum": "residual"}
)
NORM = _forward("rms_norm", save=_save, backward=_backward, strided=_STRIDED | {"out": 2})
_QUANTIZE = _forward("rms_norm_quantize", strided=_STRIDED)
BACKWARD = Op(
    "rms_norm_backward",
    _plan_backward,
    strided=_STRIDED,
    schema=Schema(f"{NORM.arguments}, Tensor grad, bool needs_weight"),
)
