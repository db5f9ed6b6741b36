"""The steps of a layer of experts whose GEMMs are in FP8."""

import torch
from torch import Tensor

from cake_jit.activation import adjustments
from cake_jit.families.fp8_gemm import blocks
from cake_jit.families.fp8_gemm import steps as gemms
from cake_jit.families.fp8_gemm.call import Tokens, Weight
from cake_jit.families.gated_act import op as gated_act
from cake_jit.families.gated_act import plan
from cake_jit.families.moe_experts import general
from cake_jit.families.moe_experts.call import Settings, is_transposed
from cake_jit.families.moe_experts.steps import new_gates_grad
from cake_jit.families.moe_rows.op import Order, gather


def quantize(stack: Tensor, with_transpose: bool) -> tuple[Weight, Weight | None]:
    """For forward and, if asked, for backward. A square block serves both, so one pass does."""
    is_swapped = is_transposed(stack)
    stored = stack.mT if is_swapped else stack
    rowwise, colwise = with_transpose or not is_swapped, with_transpose or is_swapped
    settings = plan.Settings(format="fp8_block_2d", rowwise=rowwise, colwise=colwise)
    # With `counts`, each expert has blocks and a transpose of its own.
    counts = stored.new_full(stored.shape[:1], stored.shape[1], dtype=torch.int32)
    q = gated_act.QUANTIZE.run((stored, None, None, None, counts, None, None, settings))
    sides = [Weight(q[0], q[2])] if rowwise else []
    if colwise:
        sides.insert(0 if is_swapped else 1, Weight(q[1].mT, q[3]))
    return sides[0], sides[1] if with_transpose else None


def gate_up(
    x: Tensor, weight: Weight, bias: Tensor | None, order: Order, settings: Settings, keep: bool
) -> tuple[Tokens, Tensor | None]:
    """Each row's activation, and if `keep` its gate and up."""
    if settings.has_halves:
        projected = x.new_empty(order.slots.shape[0], weight.codes.shape[1]) if keep else None
        hidden = gemms.experts_gate_up(x, weight, bias, order, _gating(settings), projected)
        if hidden is not None:
            return hidden, projected
    projected = gemms.experts_linear(Tokens(gather(x, order)), weight, bias, order, x.dtype)
    hidden = blocks.activated(projected, None, settings.gating(), settings.gated)
    return hidden, projected if keep else None


def gates_grad(
    grad: Tensor,
    transpose: Weight,
    projected: Tensor,
    weights: Tensor,
    order: Order,
    settings: Settings,
    recompute: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `steps.gates_grad`, from the transpose of down's weight."""
    rows, (experts, width, _) = projected.shape[0], transpose.codes.shape
    kernel = None
    if settings.has_halves and gemms.can_address(transpose.codes, 16):
        form, gating = "fp8_gemm.experts_gates_grad", _gating(settings)
        kernel = gemms.kernel_for(form, grad.device, grad.dtype, rows, experts, gating)
    if kernel is None:
        gathered = Tokens(gather(grad, order))
        hidden_grad = gemms.experts_linear(gathered, transpose, None, order, grad.dtype)
        return general.through_gates(hidden_grad, projected, weights, order, settings, recompute)
    parts, projected_grad, hidden = new_gates_grad(projected, width, recompute)
    x = blocks.quantized(Tokens(grad), for_gather=True)
    inputs = (*x, *transpose, *gemms.halves(projected), weights.view(-1), order.bounds, order.slots)
    outputs = (parts, *gemms.halves(projected_grad), hidden)
    kernel.launch(*inputs, *adjustments(settings.activation), *outputs)
    return parts.sum(1).view_as(weights), projected_grad, hidden


def x_grad(projected_grad: Tensor, transpose: Weight, order: Order) -> Tensor:
    dtype = projected_grad.dtype
    return gemms.experts_linear(Tokens(projected_grad), transpose, None, order, dtype)


def _gating(settings: Settings) -> gemms.Gating:
    return gemms.Gating(settings.activation, settings.match_eager)
