"""The forms of the family, each on our kernel or, where its route says so, in the general way."""

import functools

import torch
from torch import Tensor

from cake_jit.activation import adjustments
from cake_jit.families.moe_experts import general
from cake_jit.families.moe_experts.call import Settings, is_transposed
from cake_jit.families.moe_rows.op import Order
from cake_jit.formats import ceil_div
from cake_jit.jit.load import Binding
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.dispatch import find

WEIGHT_GRAD_COLS = 64  # kWeightGradCols of problem.h


def gate_up(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Order, settings: Settings, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's activation, and at least if `keep` its gate and up."""
    if (kernel := _kernel("gate_up", weight, order, settings)) is None:
        return general.gate_up(x, weight, bias, order, settings)
    rows, width = order.slots.shape[0], weight.shape[1]
    hidden = x.new_empty(rows, width // 2 if settings.gated else width)
    projected = x.new_empty(rows, width) if keep else None
    by = adjustments(settings.activation)
    kernel(x, weight, bias, order.bounds, order.slots, *by, projected, hidden)
    return hidden, projected


def down(hidden: Tensor, weight: Tensor, bias: Tensor | None, order: Order) -> Tensor:
    if (kernel := _kernel("down", weight, order)) is None:
        return general.down(hidden, weight, bias, order)
    result = hidden.new_empty(hidden.shape[0], weight.shape[1])
    kernel(hidden, weight, bias, order.bounds, result)
    return result


def gates_grad(
    grad: Tensor,
    weight: Tensor,
    projected: Tensor,
    weights: Tensor,
    order: Order,
    settings: Settings,
    recompute: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `weights` and `projected`, and if asked the weighted activation.

    The first is the activation times its own gradient, so the rows' results need not be kept.
    """
    if (kernel := _kernel("gates_grad", weight, order, settings)) is None:
        return general.gates_grad(grad, weight, projected, weights, order, settings, recompute)
    parts, projected_grad, hidden = new_gates_grad(projected, weight.shape[2], recompute)
    inputs = (grad, weight, projected, weights.view(-1), order.bounds, order.slots)
    kernel(*inputs, *adjustments(settings.activation), parts, projected_grad, hidden)
    return parts.sum(1).view_as(weights), projected_grad, hidden


def new_gates_grad(
    projected: Tensor, width: int, recompute: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The outputs of a `gates_grad` kernel, which leaves the rows of no expert alone."""
    rows = projected.shape[0]
    parts = projected.new_zeros(rows, ceil_div(width, WEIGHT_GRAD_COLS), dtype=torch.float32)
    hidden = projected.new_empty(rows, width) if recompute else None
    return parts, torch.empty_like(projected), hidden


def x_grad(projected_grad: Tensor, weight: Tensor, order: Order) -> Tensor:
    if (kernel := _kernel("x_grad", weight, order)) is None:
        return general.x_grad(projected_grad, weight, order)
    result = projected_grad.new_empty(projected_grad.shape[0], weight.shape[2])
    kernel(projected_grad, weight, order.bounds, result)
    return result


def weight_grad(form: str, x: Tensor, by_expert: Tensor, order: Order, like: Tensor) -> Tensor:
    """`x` has a row for each token, and `by_expert` for each slot. `like` is the weight."""
    if (kernel := _kernel(form, like, order)) is None:
        return general.weight_grad(form, x, by_expert, order, like)
    result = new_stack(like)
    kernel(x, by_expert, order.bounds, order.slots, result)
    return result


def new_stack(like: Tensor) -> Tensor:
    """Laid out as the weight is, so that autograd keeps it as the gradient with no copy."""
    return like.new_empty(like.mT.shape).mT if is_transposed(like) else like.new_empty(like.shape)


def _kernel(
    form: str, weight: Tensor, order: Order, settings: Settings | None = None
) -> Binding | None:
    sizes = order.slots.shape[0], weight.shape[0]
    return _find(form, weight.device, weight.dtype, *sizes, is_transposed(weight), settings)


@functools.lru_cache(4096)
def _find(
    form: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    experts: int,
    transposed: bool,
    settings: Settings | None,
) -> Binding | None:
    options = settings.options(dtype) if settings else {}
    options |= {"dtype": FLOATS[dtype], "transposed": transposed}
    found = find(f"moe_experts.{form}", device, ceil_div(rows, experts), rows=rows, **options)
    return found[1] if found else None
