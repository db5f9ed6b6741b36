"""Forward and backward on real tensors, whose widths are multiples of 8."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm.call import Weight
from cake_jit.families.fp8_gemm.steps import experts_linear
from cake_jit.families.moe_experts import fp8, steps
from cake_jit.families.moe_experts.call import Needs, Settings, Stacks, is_transposed
from cake_jit.families.moe_rows.op import Order, combine, sort, sum_experts
from cake_jit.ops.arguments import without_autocast
from cake_jit.ops.gemm import multiply_into
from cake_jit.ops.views import aligned


def new_results(x: Tensor, gate_up_weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The fake of a forward op: the result, gate and up, and the order."""
    (*_, ids, _, keep), (experts, width, _) = rest, gate_up_weight.shape
    projected = x.new_empty(ids.numel(), width) if keep else None
    order = [x.new_empty(each, dtype=torch.int32) for each in (experts + 1, ids.numel(), ids.shape)]
    return x.new_empty(x.shape), projected, *order


def new_gradients(*args: Any) -> list[Tensor]:
    """The fake of a backward op."""
    wanted = [each for each, is_needed in zip(args, args[-1], strict=False) if is_needed]
    return [steps.new_stack(t) if t.dim() == 3 else t.new_empty(t.shape) for t in wanted]


def forward(
    x: Tensor, stacks: Stacks, weights: Tensor, ids: Tensor, settings: Settings, keep: bool
) -> tuple[Tensor, Tensor | None, Order]:
    """The result, gate and up if `keep`, and the order of their rows."""
    gate_up_weight, down_weight, gate_up_bias, down_bias = _addressable(stacks)
    order = sort(ids, down_weight.shape[0])
    if ids.numel() == 0:
        return (
            x.new_zeros(x.shape),
            x.new_empty(0, gate_up_weight.shape[1]) if keep else None,
            order,
        )
    hidden, projected = steps.gate_up(
        aligned(x), gate_up_weight, gate_up_bias, order, settings, keep
    )
    projected = projected if keep else None
    results = steps.down(hidden, down_weight, down_bias, order)
    del hidden
    return combine(results, order, weights), projected, order


def fp8_forward(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    settings: Settings,
    keep: bool,
) -> tuple[Tensor, Tensor | None, Order]:
    """As `forward`."""
    experts, width, _ = gate_up.codes.shape
    order = sort(ids, experts)
    if ids.numel() == 0:
        return x.new_zeros(x.shape), x.new_empty(0, width) if keep else None, order
    hidden, projected = fp8.gate_up(aligned(x), gate_up, gate_up_bias, order, settings, keep)
    results = experts_linear(hidden, down, down_bias, order, x.dtype)
    del hidden
    return combine(results, order, weights), projected, order


def backward(
    x: Tensor,
    stacks: Stacks,
    weights: Tensor,
    projected: Tensor,
    order: Order,
    grad: Tensor,
    settings: Settings,
    needs: Needs,
    transposes: tuple[Weight, Weight] | None = None,
) -> list[Tensor]:
    """The gradients that are needed. With the weights' `transposes`, GEMMs on those are in FP8."""
    if weights.numel() == 0:
        return [each.zero_() for each in new_gradients(x, *stacks, weights, needs)]
    with without_autocast(x):
        found = _backward(x, stacks, weights, projected, order, grad, settings, needs, transposes)
    return [found[name] for name in needs.names()]


def _backward(
    x: Tensor,
    stacks: Stacks,
    weights: Tensor,
    projected: Tensor,
    order: Order,
    grad: Tensor,
    settings: Settings,
    needs: Needs,
    transposes: tuple[Weight, Weight] | None,
) -> dict[str, Tensor]:
    """At least those that are needed. The largest come last, when the least is held."""
    gate_up_weight, down_weight, _, down_bias = _addressable(stacks)
    grad, weights = aligned(grad), aligned(weights)
    rest = projected, weights, order, settings, needs.down_weight
    if transposes is None:
        weights_grad, projected_grad, hidden = steps.gates_grad(grad, down_weight, *rest)
    else:
        weights_grad, projected_grad, hidden = fp8.gates_grad(grad, transposes[1], *rest)
    found = {"weights": weights_grad}
    if needs.weights and down_bias is not None:
        weights_grad += _through_bias(grad, down_bias, order)
    if needs.down_bias:
        found["down_bias"] = sum_experts(grad, order, weights)
    if needs.gate_up_bias:
        found["gate_up_bias"] = sum_experts(projected_grad, order)
    if needs.x and transposes is None:
        found["x"] = combine(steps.x_grad(projected_grad, gate_up_weight, order), order)
    if needs.x and transposes is not None:
        found["x"] = combine(fp8.x_grad(projected_grad, transposes[0], order), order)
    if hidden is not None:
        found["down_weight"] = steps.weight_grad(
            "down_weight_grad", grad, hidden, order, down_weight
        )
    del hidden
    if needs.gate_up_weight:
        found["gate_up_weight"] = steps.weight_grad(
            "gate_up_weight_grad", aligned(x), projected_grad, order, gate_up_weight
        )
    return found


def _through_bias(grad: Tensor, bias: Tensor, order: Order) -> Tensor:
    """What its expert's bias adds to the gradient of each slot's weight."""
    products = grad.new_empty(grad.shape[0], bias.shape[0], dtype=torch.float32)
    multiply_into(products, grad, bias.T, add=False)
    experts = torch.searchsorted(order.ends[:-1], order.rows, right=True)
    return products.gather(1, experts).where(order.rows < order.ends[-1], 0)


def _addressable(stacks: Stacks) -> Stacks:
    biases = [each if each is None else aligned(each) for each in stacks[2:]]
    return Stacks(_stack(stacks.gate_up_weight), _stack(stacks.down_weight), *biases)


def _stack(stack: Tensor) -> Tensor:
    return aligned(stack.mT).mT if is_transposed(stack) else aligned(stack)
