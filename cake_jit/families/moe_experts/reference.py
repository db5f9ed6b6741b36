"""A layer of experts. Its GEMMs may add in any order, so it has a tolerance."""

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.families.fp8_gemm.call import Pair
from cake_jit.families.fp8_gemm.reference import project
from cake_jit.families.gated_act.reference import act, gated_act
from cake_jit.ops.views import as_matrix

__all__ = ["moe_experts"]


def moe_experts(
    x: Tensor,
    gate_up_weight: Tensor | Pair,
    down_weight: Tensor | Pair,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    interleaved: bool = False,
    match_eager: bool = False,
) -> Tensor:
    tokens, ids, weights = as_matrix(x), as_matrix(ids), as_matrix(weights)
    terms = tokens.new_zeros(*ids.shape, x.shape[-1], dtype=torch.float32)
    stacks = [
        stack if isinstance(stack, Tensor) else zip(*stack, strict=True)
        for stack in (gate_up_weight, down_weight)
    ]
    for expert, (gate_up, down) in enumerate(zip(*stacks, strict=True)):
        slots = torch.where(ids == expert)
        biases = [each if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        projected = project(tokens[slots[0]], gate_up, biases[0])
        if gated:
            hidden = gated_act(
                projected, activation=activation, interleaved=interleaved, match_eager=match_eager
            )
        else:
            hidden = act(projected, activation=activation, match_eager=match_eager)
        terms[slots] = project(hidden, down, biases[1]).float() * weights[slots][:, None]
    return terms.sum(1).to(x.dtype).view(x.shape)
