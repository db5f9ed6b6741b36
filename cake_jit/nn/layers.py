"""Runs a gated MLP's linear layers: as one op if they are plain, or else each in turn."""

from typing import Any

from torch import Tensor

from cake_jit.nn.gating import Gating
from cake_jit.nn.plain import has_global_hooks, is_plain_linear, is_plain_tensor
from cake_jit.ops.gated_mlp import gated_mlp


def run_layers(
    x: Tensor,
    gate: Any,
    up: Any,
    down: Any,
    gating: Gating,
    *,
    precision: str,
    recompute: bool,
    up_first: bool = False,
) -> Tensor:
    """`up` is None if `gate` makes both. Their order matters to adapters that have dropout."""
    result: Tensor
    if is_plain_tensor(x) and can_fuse(gate, up, down, gating):
        result = gated_mlp(
            x,
            gate.weight,
            None if up is None else up.weight,
            down.weight,
            gate_bias=gate.bias,
            up_bias=None if up is None else up.bias,
            down_bias=down.bias,
            activation=gating.activation,
            match_eager=gating.match_eager,
            precision=precision,
            recompute=recompute,
        )
    elif up is None:
        result = down(gating(gate(x)))
    elif up_first:
        result = down(gating(up=up(x), x=gate(x)))
    else:
        result = down(gating(gate(x), up(x)))
    return result


def can_fuse(gate: Any, up: Any, down: Any, gating: Gating) -> bool:
    return (
        is_plain_linear(gate)
        and (up is None or is_plain_linear(up))
        and is_plain_linear(down)
        and not (gating.interleaved or has_global_hooks())
    )
