"""LayerNorm, alone or after a residual's addition."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cake_jit.families.rms_norm.call import checked_numbers, dtype_of, layer_options, workspace
from cake_jit.ops import arguments as check
from cake_jit.ops.launch import Launch, Output, like
from cake_jit.ops.op import Op
from cake_jit.ops.views import rows_of


class Settings(NamedTuple):
    eps: float
    weight_offset: float
    round_sum: bool = True


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias, with gradients.

    Args:
        x: BF16, FP16 or FP32 `[..., width]`.
        weight: `[width]`, in `x`'s dtype or float32; or None.
        bias: `[width]`, in the weight's dtype or else `x`'s; or None.
        eps: Is added to the variance.
        weight_offset: 1 in Nemotron.
        out: A buffer for the result, which then has no gradient. It may be `x`.
    """
    settings = Settings(eps, weight_offset)
    return NORM(x, None, weight, bias, settings, out=() if out is None else (out,))[0]


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    round_sum: bool = True,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(x + residual)` and that sum. The last two arguments are `add_rms_norm`'s."""
    check.expect_given("residual", residual)
    check.expect_flags(inplace=inplace)
    settings, out = Settings(eps, weight_offset, round_sum), (x, residual) if inplace else ()
    result, total = NORM(x, residual, weight, bias, settings, out=out, option="inplace=True")
    return result, total


def _plan(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: Settings,
) -> Launch:
    numbers = checked_numbers(x, weight, settings.eps, settings.weight_offset)
    if bias is not None:
        check.expect_like("bias", bias, x if weight is None else weight, x.shape[-1:])
    form = "rms_norm.layer_fwd"
    options = layer_options(x.dtype, dtype_of(weight), bias is not None)
    if residual is not None:
        check.expect_like("residual", residual, x, x.shape)
        form = "rms_norm.add_layer_fwd"
        options["round_sum"] = settings.round_sum or x.dtype.itemsize == 4
    outputs = [like("out", x), like("sum", residual)]
    return Launch(form, x.shape[-1], options, numbers, outputs, rows=rows_of(x))


def _plan_backward(
    x: Tensor,
    sum_grad: Tensor | None,
    weight: Tensor | None,
    grad: Tensor,
    settings: Settings,
    has_bias: bool,
    needs_vectors: bool,
) -> Launch:
    """`x` is what was normalized. The gradients of the weight and the bias come together."""
    weight_grad = like("weight_grad", weight) if needs_vectors else None
    bias_grad = None
    if needs_vectors and has_bias:
        bias_grad = Output("bias_grad", x.shape[-1:], dtype_of(weight) or x.dtype)
    return Launch(
        "rms_norm.layer_bwd" if sum_grad is None else "rms_norm.add_layer_bwd",
        x.shape[-1],
        layer_options(x.dtype, dtype_of(weight), has_bias),
        (float(settings.eps), float(settings.weight_offset)),
        [like("x_grad", x), weight_grad, bias_grad],
        workspace=partial(workspace, x, (weight_grad is not None) + (bias_grad is not None)),
        rows=rows_of(x),
    )


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    x, residual, weight, bias, ctx.settings = args
    ctx.adds, ctx.has_bias = residual is not None, bias is not None
    ctx.save_for_backward(results[1] if ctx.adds else x, weight)


def _backward(ctx: Any, grad: Any, sum_grad: Any) -> dict[str, Tensor | None]:
    x_grad, weight_grad, bias_grad = sum_grad, None, None
    if grad is not None:
        x, weight = ctx.saved_tensors
        wanted = ctx.has_bias, ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        x_grad, weight_grad, bias_grad = BACKWARD(x, sum_grad, weight, grad, ctx.settings, *wanted)
    residual_grad = x_grad if ctx.adds else None
    return {"x": x_grad, "residual": residual_grad, "weight": weight_grad, "bias": bias_grad}


_STRIDED = dict.fromkeys(("x", "residual", "grad", "sum_grad", "out", "sum"), 2)
NORM = Op(
    "layer_norm",
    _plan,
    save=_save,
    backward=_backward,
    out=("out", "sum?"),
    in_place={"out": "x", "sum": "residual"},
    strided=_STRIDED,
)
BACKWARD = Op("layer_norm_backward", _plan_backward, strided=_STRIDED)
