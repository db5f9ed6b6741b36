"""The first half of the MLP on quantized weights."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm import blocks, steps
from cake_jit.families.fp8_gemm.call import BLOCK, Tokens, Weight
from cake_jit.families.gated_mlp import kernels
from cake_jit.families.gated_mlp.call import Settings
from cake_jit.ops.views import rows_of


def gate_up(
    x: Tokens,
    gate: Weight,
    up: Weight | None,
    biases: steps.Optionals,
    settings: Settings,
    projected: Tensor | None,
    dtype: torch.dtype,
) -> Tokens:
    """The activation. Fills `projected` if it is given."""
    gating = steps.Gating(settings.activation, settings.match_eager)
    kept: Any = (None, None) if projected is None else kernels.halves(projected)
    hidden = None
    if up is not None:
        hidden = steps.gate_up(x, gate, up, biases, gating, kept, dtype)
    elif gate.codes.shape[0] % (2 * BLOCK) == 0 and gate.codes.shape[0]:
        hidden = steps.gate_up(x, *gate.halves(), steps.halves(biases[0]), gating, kept, dtype)
    if hidden is not None:
        return hidden

    if projected is None:
        projected = new_projected(x.values, gate.codes, up is None, dtype)
    if up is None:
        steps.linear(x, gate, biases[0], projected)
        return blocks.activated(projected, None, settings.gating())
    x = blocks.quantized(x)
    steps.linear(x, gate, biases[0], projected[0])
    steps.linear(x, up, biases[1], projected[1])
    return blocks.activated(projected[0], projected[1], settings.gating())


def new_projected(x: Tensor, gate_weight: Tensor, is_merged: bool, dtype: torch.dtype) -> Tensor:
    """As the native backward reads it."""
    shape = (rows_of(x), gate_weight.shape[0])
    return x.new_empty(shape if is_merged else (2, *shape), dtype=dtype)
