"""The gated MLP's forward. Its GEMMs may add in any order, so it has a tolerance."""

from torch import Tensor
from torch.nn.functional import linear

from cake_jit.activation import Activation
from cake_jit.families.gated_act.reference import gated_act

__all__ = ["gated_mlp"]


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | str = "silu",
    match_eager: bool = False,
) -> Tensor:
    gate = linear(x, gate_weight, gate_bias)
    up = None if up_weight is None else linear(x, up_weight, up_bias)
    hidden = gated_act(gate, up, activation=activation, match_eager=match_eager)
    return linear(hidden, down_weight, down_bias)
