"""The torch ops of experts in FP8: with a checkpoint's weights, and with `precision="fp8"`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm.blocks import dequantized
from cake_jit.families.fp8_gemm.call import BLOCK, Weight
from cake_jit.families.moe_experts import fp8, passes
from cake_jit.families.moe_experts.call import Needs, Settings, Stacks
from cake_jit.families.moe_experts.gradient import differentiable
from cake_jit.families.moe_rows.op import Order
from cake_jit.formats import E4M3, ceil_div


def _frozen(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    ids: Tensor,
    settings: Settings,
    keep: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    pairs = Weight(gate_up_weight, gate_up_scales), Weight(down_weight, down_scales)
    biases = gate_up_bias, down_bias
    result, projected, order = passes.fp8_forward(x, *pairs, *biases, weights, ids, settings, keep)
    return result, projected, *order


def _frozen_gradients(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    projected: Tensor,
    bounds: Tensor,
    slots: Tensor,
    rows: Tensor,
    grad: Tensor,
    settings: Settings,
    needs: list[bool],
) -> list[Tensor]:
    pairs = Weight(gate_up_weight, gate_up_scales), Weight(down_weight, down_scales)
    gate_up, down = (dequantized(each, x.dtype) for each in pairs)
    stacks, order = Stacks(gate_up, down, gate_up_bias, down_bias), Order(bounds, slots, rows)
    return passes.backward(x, stacks, weights, projected, order, grad, settings, Needs(*needs))


class _Results(NamedTuple):
    result: Tensor
    projected: Tensor | None
    bounds: Tensor
    slots: Tensor
    rows: Tensor
    # The weights' transposes, for backward.
    gate_up_codes: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_codes: Tensor | None = None
    down_scales: Tensor | None = None


def _training(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    settings: Settings,
    keep: bool,
) -> _Results:
    gate_up, gate_up_transpose = fp8.quantize(gate_up_weight, keep)
    down, down_transpose = fp8.quantize(down_weight, keep)
    stacks = gate_up, down, gate_up_bias, down_bias
    result, projected, order = passes.fp8_forward(x, *stacks, weights, ids, settings, keep)
    return _Results(result, projected, *order, *(gate_up_transpose or ()), *(down_transpose or ()))


def _training_fake(x: Tensor, *rest: Any) -> _Results:
    (gate_up, down, *_, keep), results = rest, passes.new_results(x, *rest)
    if keep:
        results += (*_new_transpose(gate_up), *_new_transpose(down))
    return _Results(*results)


def _new_transpose(stack: Tensor) -> Weight:
    experts, rows, cols = stack.shape
    blocks = experts, ceil_div(cols, BLOCK), ceil_div(rows, BLOCK)
    codes = stack.new_empty(experts, cols, rows, dtype=E4M3)
    return Weight(codes, stack.new_empty(blocks, dtype=torch.float32))


def _training_gradients(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    projected: Tensor,
    bounds: Tensor,
    slots: Tensor,
    rows: Tensor,
    gate_up_codes: Tensor,
    gate_up_scales: Tensor,
    down_codes: Tensor,
    down_scales: Tensor,
    grad: Tensor,
    settings: Settings,
    needs: list[bool],
) -> list[Tensor]:
    stacks, wanted = Stacks(gate_up_weight, down_weight, gate_up_bias, down_bias), Needs(*needs)
    transposes = Weight(gate_up_codes, gate_up_scales), Weight(down_codes, down_scales)
    order = Order(bounds, slots, rows)
    return passes.backward(x, stacks, weights, projected, order, grad, settings, wanted, transposes)


FROZEN = differentiable("fp8_moe_experts", _frozen, passes.new_results, _frozen_gradients)
TRAINING = differentiable("moe_experts_in_fp8", _training, _training_fake, _training_gradients)
