"""Activations with no gate: the family's kernels, with 1 for up. See docs/activations.md."""

from functools import partial

from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.families.gated_act import schemas
from cake_jit.families.gated_act.op import SIDES, as_float32, gradient_by, save_inputs
from cake_jit.families.gated_act.plan import Settings, plan_of
from cake_jit.formats import AMAX_FLOOR
from cake_jit.ops.launch import Buffers
from cake_jit.ops.op import Op
from cake_jit.ops.quantizing import as_quantized, four_buffers
from cake_jit.quantized import Quantized


def act(
    x: Tensor,
    *,
    activation: Activation | str,
    row_weights: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    match_eager: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """f(x), with gradients for `x` and `row_weights`. The arguments are those of `gated_act`.

    The activation has no `limit` or `up_offset`, which are about up.
    """
    inputs = (x, None, None, as_float32(row_weights), counts, expert_ends, None)
    settings = Settings(activation, False, match_eager, expert_alignment)
    return ACT(*inputs, settings, out=() if out is None else (out,))[0]


def act_quantize(
    x: Tensor,
    *,
    activation: Activation | str,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    row_weights: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    match_eager: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """`quantize(act(...))`, byte for byte, in one pass. The result has no gradient."""
    inputs = (x, None, None, as_float32(row_weights), counts, expert_ends, scale)
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales, pad_to)
    settings = Settings(activation, False, match_eager, expert_alignment, *scaling)
    buffers = () if out is None else four_buffers(out)
    return as_quantized(ACT_QUANTIZE(*inputs, settings, out=buffers), out)


def act_quantize_backward(
    x: Tensor,
    *,
    grad_output: Tensor,
    activation: Activation | str,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    row_weights: Tensor | None = None,
    row_weights_grad: Tensor | None = None,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    match_eager: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """Quantizes the gradient of `x`. The arguments are those of `gated_act_quantize_backward`."""
    inputs = (x, None, grad_output, as_float32(row_weights), counts, expert_ends, scale)
    sums_rows = row_weights_grad is not None
    scaling = (format, scale_layout, rowwise, colwise, amax_floor, pow2_scales, pad_to)
    settings = Settings(activation, False, match_eager, expert_alignment, *scaling, sums_rows)
    buffers = () if out is None else four_buffers(out)
    if row_weights_grad is not None:
        buffers = (*(buffers or [None] * 4), row_weights_grad)
    return as_quantized(BACKWARD_QUANTIZE(*inputs, settings, out=buffers), out)


_op, _plan = partial(Op, strided={"x": 1, "grad_output": 1}), partial(plan_of, gated=False)
BACKWARD = _op("act_backward", _plan("bwd", quantizes=False), schema=schemas.ACT_BACKWARD)
ACT = _op(
    "act",
    _plan("fwd", quantizes=False),
    save=save_inputs,
    backward=partial(gradient_by, BACKWARD),
    out=["out"],
    schema=schemas.ACT,
)
ACT_QUANTIZE = _op(
    "act_quantize", _plan("fwd", quantizes=True), out=SIDES, schema=schemas.ACT_QUANTIZE
)
BACKWARD_QUANTIZE = _op(
    "act_quantize_backward",
    _plan("bwd", quantizes=True),
    out=[*SIDES, "row_weights_grad?"],
    schema=schemas.ACT_BACKWARD_QUANTIZE,
)
