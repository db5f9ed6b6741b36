"""Each form on PyTorch's grouped GEMM. Rows after the last expert's hold anything."""

import torch
from torch import Tensor

from cake_jit.families.gated_act import op as gated_act
from cake_jit.families.gated_act import ungated
from cake_jit.families.moe_experts.call import Settings, is_transposed
from cake_jit.families.moe_rows.op import Order, gather


def gate_up(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Order, settings: Settings
) -> tuple[Tensor, Tensor]:
    projected = down(gather(x, order), weight, bias, order)
    return _activate(projected, None, settings), projected


def down(hidden: Tensor, weight: Tensor, bias: Tensor | None, order: Order) -> Tensor:
    result = torch._grouped_mm(hidden, weight.mT, order.ends)
    if bias is not None:
        rows = torch.arange(len(result), dtype=torch.int32, device=result.device)
        result += bias[torch.searchsorted(order.ends[:-1], rows, right=True)]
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
    hidden_grad = x_grad(gather(grad, order), weight, order)
    return through_gates(hidden_grad, projected, weights, order, settings, recompute)


def through_gates(
    hidden_grad: Tensor,
    projected: Tensor,
    weights: Tensor,
    order: Order,
    settings: Settings,
    recompute: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    row_weights = weights.view(-1).index_select(0, order.slots)
    op = gated_act.BACKWARD if settings.gated else ungated.BACKWARD
    projected_grad, *_, rows_grad = op.run(_args(projected, hidden_grad, row_weights, settings))
    weights_grad = rows_grad[order.rows].where(order.rows < order.ends[-1], 0)
    hidden = _activate(projected, row_weights, settings) if recompute else None
    return weights_grad, projected_grad, hidden


def x_grad(projected_grad: Tensor, weight: Tensor, order: Order) -> Tensor:
    return torch._grouped_mm(projected_grad, weight, order.ends)


def weight_grad(form: str, x: Tensor, by_expert: Tensor, order: Order, like: Tensor) -> Tensor:
    left, right = gather(x, order), by_expert
    if (form == "gate_up_weight_grad") != is_transposed(like):
        left, right = right, left
    result = torch._grouped_mm(left.T, right, order.ends)
    return result.mT if is_transposed(like) else result


def _activate(projected: Tensor, row_weights: Tensor | None, settings: Settings) -> Tensor:
    op = gated_act.ACTIVATE if settings.gated else ungated.ACT
    hidden: Tensor = op.run(_args(projected, None, row_weights, settings))[0]
    return hidden


def _args(
    projected: Tensor, grad: Tensor | None, row_weights: Tensor | None, settings: Settings
) -> tuple[object, ...]:
    return projected, None, grad, row_weights, None, None, None, settings.gating()
