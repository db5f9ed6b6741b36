"""Checks a call of the family, and says what to launch for it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.activation import Activation, activation_options, adjustments, as_activation
from cake_jit.formats import AMAX_FLOOR, FORMATS, ceil_div, layout_of
from cake_jit.jit.family import Value
from cake_jit.ops import arguments as check
from cake_jit.ops import quantizing
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output, like
from cake_jit.ops.views import rows_of

_SUM_COLS = 32  # kSumCols of problem.h


class Settings(NamedTuple):
    activation: Activation | str = "silu"
    interleaved: bool = False
    match_eager: bool = False
    expert_alignment: int = 1
    format: str = "mxfp8"
    scale_layout: str | None = None
    rowwise: bool = True
    colwise: bool = False
    amax_floor: float = AMAX_FLOOR
    pow2_scales: bool = False
    pad_to: int = 1
    sums_rows: bool = False  # whether a quantizing backward also makes the row weights' gradient


def plan_of(stage: str, quantizes: bool, gated: bool = True) -> Callable[..., Launch]:
    """`stage` and `gated` are as in family.toml."""

    def plan(
        x: Tensor,
        up: Tensor | None,
        grad_output: Tensor | None,
        row_weights: Tensor | None,
        counts: Tensor | None,
        expert_ends: Tensor | None,
        scale: Tensor | None,
        settings: Settings,
    ) -> Launch:
        is_backward, has_up = stage in ("bwd", "recompute"), gated and stage != "quantize"
        check.expect_rows("x", x, min_rank=2 if quantizes else 1)
        if quantizes:
            _check_format(stage, settings, scale, x, counts)
        # No block may span the gradients of gate and of up.
        has_two_parts = quantizes and is_backward and gated and not settings.interleaved
        multiple = (FORMATS[settings.format].block or 1) if has_two_parts else 1
        k = _width("x", x, up, settings, multiple) if has_up else x.shape[-1]
        if is_backward:
            check.expect_like("grad_output", grad_output, x, (*x.shape[:-1], k))
        if row_weights is not None:
            _expect_per_row(row_weights, x)
        elif settings.sums_rows:
            raise ValueError("row_weights_grad needs row_weights, got None")
        _check_experts(x, counts, expert_ends, settings.expert_alignment)

        shape = (*x.shape[:-1], 2 * k if is_backward and gated else k)
        sums_rows = row_weights is not None and (settings.sums_rows if quantizes else is_backward)
        form = stage
        scaling: tuple[object, ...] = (None, None, None)
        outputs: list[Output | None] = [Output("out", shape, x.dtype)]
        if quantizes:
            form, scaling, outputs = _quantizing(stage, settings, shape, counts is not None)
        elif is_backward:
            again = like("activation", grad_output) if stage == "recompute" else None
            outputs = [like("x_grad", x), like("up_grad", up), again]
        outputs += [None] * (4 - len(outputs))
        outputs.append(like("row_weights_grad", row_weights) if sums_rows else None)

        activation = as_activation(settings.activation)
        options: dict[str, Value] = {"dtype": FLOATS[x.dtype]}
        if not gated:
            if activation.limit is not None or activation.up_offset:
                raise ValueError("activation must have no limit or up_offset, as there is no up")
            options["gated"] = False
        if stage != "quantize":
            options |= activation_options(activation, settings.match_eager, x.dtype.itemsize)
        if stage != "recompute":
            options["skip_padding"] = counts is not None or expert_ends is not None
        if stage in ("fwd", "bwd"):
            options |= {"interleaved": settings.interleaved, "weighted": row_weights is not None}
        alignment = None if expert_ends is None else settings.expert_alignment
        return Launch(
            f"gated_act.{form}",
            rows_of(x) * k,
            options,
            (alignment, *adjustments(activation), *scaling),
            outputs,
            workspace=partial(_workspace, x, 2 * k if settings.interleaved else k, sums_rows),
            after=quantizing.copy_given_scale if FORMATS[settings.format].is_given else None,
            rows=_column_length(x, counts, settings) if quantizes and settings.colwise else None,
        )

    return plan


def plan_silu_mxfp8(gated_input: Tensor, rowwise: bool, colwise: bool, pad_to: int) -> Launch:
    """FlashInfer's functions have plans of their own, whose shorter keys save host time."""
    settings = Settings(rowwise=rowwise, colwise=colwise, pad_to=pad_to)
    launch = _silu_mxfp8("fwd", gated_input, None, settings)
    return launch._replace(scalars=(None, None, *launch.scalars))


def plan_silu_mxfp8_backward(
    gated_input: Tensor,
    up: Tensor | None,
    grad_output: Tensor,
    rowwise: bool,
    colwise: bool,
    pad_to: int,
) -> Launch:
    settings = Settings(rowwise=rowwise, colwise=colwise, pad_to=pad_to)
    return _silu_mxfp8("bwd", gated_input, grad_output, settings)


def _silu_mxfp8(stage: str, x: Tensor, grad_output: Tensor | None, settings: Settings) -> Launch:
    check.expect_rows("gated_input", x, min_rank=2, dtypes=[torch.bfloat16])
    _width("gated_input", x, None, settings, multiple=32)
    unused = (None, None, None, None)
    launch = _QUANTIZING[stage](x, None, grad_output, *unused, settings)
    return launch._replace(scalars=(*unused, *launch.scalars, None), workspace=None)


def _width(name: str, x: Tensor, up: Tensor | None, settings: Settings, multiple: int) -> int:
    """K: that of the gate, and of up."""
    if up is not None:
        if settings.interleaved:
            raise ValueError("up must be None when interleaved=True, since x then holds both")
        check.expect_like("up", up, x, x.shape)
    parts, columns = (2, "2K columns") if up is None else (1, "K columns")
    if x.shape[-1] % (parts * multiple):
        with_k = f"with K a multiple of {multiple}" if multiple > 1 else "of gate and up"
        raise check.refuse_shape(name, x, f"{columns} {with_k}")
    return x.shape[-1] // parts


def _expect_per_row(row_weights: Tensor, x: Tensor) -> None:
    check.expect_tensor("row_weights", row_weights, torch.float32)
    check.expect_device("row_weights", row_weights, x.device)
    leading = tuple(x.shape[:-1])
    if row_weights.shape != ((*leading, 1) if row_weights.dim() == x.dim() else leading):
        must = f"shape {list(leading)} or {[*leading, 1]}"
        raise check.refuse_shape("row_weights", row_weights, must)


def _check_experts(x: Tensor, counts: Tensor | None, ends: Tensor | None, alignment: int) -> None:
    if counts is not None and ends is not None:
        raise ValueError("give counts for 3-D input or expert_ends for 2-D input, not both")
    for name, bounds, rank in (("counts", counts, 3), ("expert_ends", ends, 2)):
        if bounds is not None:
            check.expect_device(name, check.expect_tensor(name, bounds, torch.int32), x.device)
            if x.dim() != rank:
                raise check.refuse_shape("x", x, f"{rank} dimensions with {name}")
            if bounds.dim() != 1 or (rank == 3 and bounds.shape[0] != x.shape[0]):
                count = x.shape[0] if rank == 3 else "experts"
                raise check.refuse_shape(name, bounds, f"shape [{count}]")
    if ends is not None and not (isinstance(alignment, int) and 1 <= alignment <= 2**30):
        raise ValueError(f"expert_alignment must be an integer from 1 to 2^30, got {alignment!r}")


def _check_format(
    stage: str, settings: Settings, scale: Tensor | None, x: Tensor, counts: Tensor | None
) -> None:
    layout_of(settings.format, settings.scale_layout)
    if not (settings.rowwise or settings.colwise):
        raise ValueError("at least one of rowwise and colwise must be true, got neither")
    if settings.colwise and not FORMATS[settings.format].has_colwise:
        where = "mxfp8, mxfp4, fp8_block and fp8_block_2d"
        raise quantizing.not_offered("colwise=True", settings.format, where)
    if stage == "bwd" and FORMATS[settings.format].has_global_scale:
        raise quantizing.not_offered("backward", settings.format, "mxfp4 and the FP8 formats")
    experts = None if counts is None else x.shape[0]
    quantizing.check_given_scale(settings.format, scale, x.device, experts)


def _quantizing(
    stage: str, settings: Settings, shape: tuple[int, ...], stacked: bool
) -> tuple[str, tuple[object, ...], list[Output | None]]:
    """The form, the binding's arguments for scaling, and the outputs."""
    format, layout, rowwise, colwise, amax_floor, pow2_scales, pad_to = settings[4:11]
    scaling = quantizing.checked_scaling(format, layout, amax_floor, pow2_scales)
    sides = "both" if rowwise and colwise else "row" if rowwise else "col"
    layout = layout_of(format, layout)
    outputs = quantizing.quantized_outputs(shape, format, layout, rowwise, colwise, stacked, pad_to)
    if pad_to > 1:  # the binding's only optional argument
        scaling = (*scaling, pad_to)
    return f"{format}_{stage}_{sides}", scaling, [*outputs]


def _column_length(x: Tensor, counts: Tensor | None, settings: Settings) -> int:
    rows = rows_of(x) if counts is None else x.shape[1]
    return ceil_div(rows, settings.pad_to) * settings.pad_to


def _workspace(x: Tensor, cols: int, sums_rows: bool) -> Output | None:
    """Partial sums of the row weights' gradient."""
    shape = (rows_of(x), ceil_div(cols, _SUM_COLS))
    return Output("workspace", shape, torch.float32) if sums_rows else None


_QUANTIZING = {stage: plan_of(stage, quantizes=True) for stage in ("fwd", "bwd")}
