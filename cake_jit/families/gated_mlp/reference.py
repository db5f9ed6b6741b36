"""The gated MLP's forward. Its GEMMs may add in any order, so it has a tolerance."""

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.families.fp8_gemm.call import Pair
from cake_jit.families.fp8_gemm.reference import project
from cake_jit.families.gated_act.reference import gated_act
from cake_jit.quantized import Quantized

__all__ = ["gated_mlp"]


def gated_mlp(
    x: Tensor | Quantized,
    gate_weight: Tensor | Pair,
    up_weight: Tensor | Pair | None,
    down_weight: Tensor | Pair,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | str = "silu",
    match_eager: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    gate = project(x, gate_weight, gate_bias, dtype)
    up = None if up_weight is None else project(x, up_weight, up_bias, dtype)
    hidden = gated_act(gate, up, activation=activation, match_eager=match_eager)
    return project(hidden, down_weight, down_bias)
