"""RMSNorm of each group of columns, and with a gate. `rms_norm` calls it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cake_jit.families.rms_norm.call import checked_numbers, dtype_of, options_of, workspace
from cake_jit.ops import arguments as check
from cake_jit.ops.launch import Launch, like
from cake_jit.ops.op import Op
from cake_jit.ops.views import rows_of


class Settings(NamedTuple):
    eps: float
    weight_offset: float
    round_before_weight: bool
    gate_first: bool
    group_size: int | None


def _plan(x: Tensor, gate: Tensor | None, weight: Tensor | None, settings: Settings) -> Launch:
    numbers = checked_numbers(x, weight, settings.eps, settings.weight_offset)
    options = options_of(x.dtype, dtype_of(weight), settings.round_before_weight)
    if gate is not None:
        check.expect_like("gate", gate, x, x.shape)
        options["gate_first"] = settings.gate_first
    elif settings.gate_first:
        raise ValueError("gate_first needs a gate, got None")
    size = _group_size(settings.group_size, x.shape[-1])
    form = "rms_norm.grouped_fwd" if gate is None else "rms_norm.gated_fwd"
    return Launch(form, size, options, (*numbers, size), [like("out", x)], rows=rows_of(x))


def _group_size(size: object, width: int) -> int:
    if size is None:
        return max(width, 1)
    if isinstance(size, bool) or not isinstance(size, int):
        raise TypeError(f"group_size must be an integer or None, got {type(size).__name__}")
    if size < 1 or width % size:
        raise ValueError(f"group_size must divide the width, {width}, got {size}")
    return size


def _plan_backward(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    grad: Tensor,
    settings: Settings,
    needs_weight: bool,
) -> Launch:
    forward = _plan(x, gate, weight, settings)
    weight_grad = like("weight_grad", weight) if needs_weight else None
    return forward._replace(
        form=forward.form.replace("fwd", "bwd"),
        outputs=[like("x_grad", x), weight_grad, like("gate_grad", gate)],
        workspace=partial(workspace, x, needs_weight),
    )


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    *tensors, ctx.settings = args
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> dict[str, Tensor | None]:
    x, gate, weight = ctx.saved_tensors
    needs_weight = weight is not None and ctx.needs_input_grad[2]
    grads = BACKWARD(x, gate, weight, grad, ctx.settings, needs_weight)
    return dict(zip(("x", "weight", "gate"), grads, strict=True))


_STRIDED = dict.fromkeys(("x", "gate", "grad", "out"), 2)
NORM = Op(
    "grouped_rms_norm",
    _plan,
    save=_save,
    backward=_backward,
    out=["out"],
    in_place={"out": "x"},
    strided=_STRIDED,
)
BACKWARD = Op("grouped_rms_norm_backward", _plan_backward, strided=_STRIDED)
