"""`reproducible_linear`'s contract, step by step. It is slow, and never changes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.numerics.arithmetic import fma

__all__ = ["reproducible_linear"]

PANEL, PIECE, CHAINS = 4096, 16, 16


def reproducible_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    tokens = x.detach().float().reshape(x.shape[:-1].numel(), x.shape[-1])
    total = tokens.new_zeros(len(tokens), len(weight))
    for panels in zip(tokens.split(PANEL, 1), weight.detach().float().split(PANEL, 1), strict=True):
        a, b = map(_dealt, panels)
        chains = total.new_zeros(CHAINS, *total.shape)
        for x_step, weight_step in zip(a, b, strict=True):
            chains = fma(x_step[:, :, None], weight_step[:, None, :], chains)
        for chain in chains:
            total = total + chain
    total = total if bias is None else total + bias.detach().float()
    return total.masked_fill(total.isnan(), torch.nan).reshape(*x.shape[:-1], len(weight))


def _dealt(panel: Tensor) -> Tensor:
    """From `[rows, columns]` to `[steps, chains, rows]`. The zeros that pad it change no bit."""
    padded = pad(panel, (0, -panel.shape[1] % (CHAINS * PIECE)))
    pieces = padded.reshape(len(panel), padded.shape[1] // (CHAINS * PIECE), CHAINS, PIECE)
    return pieces.permute(1, 3, 2, 0).flatten(0, 1)
