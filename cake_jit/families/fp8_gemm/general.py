"""The GEMMs on any device: PyTorch's, on operands that are dequantized for the call."""

import torch
from torch import Tensor

from cake_jit.families.fp8_gemm.blocks import dequantized, dequantized_tokens
from cake_jit.families.fp8_gemm.call import Tokens, Weight
from cake_jit.families.moe_rows.op import Order
from cake_jit.formats import E4M3, ceil_div
from cake_jit.ops.arguments import without_autocast

_MOST_DEQUANTIZED = 2**27  # values of the experts' weights at a time


def linear(x: Tokens, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    dtype = _working_dtype(out)
    operands = dequantized_tokens(x, dtype), dequantized(weight, dtype)
    with without_autocast(out):
        out.copy_(torch.nn.functional.linear(*operands, None if bias is None else bias.to(dtype)))


def experts_linear(
    x: Tokens, weight: Weight, bias: Tensor | None, order: Order, out: Tensor
) -> None:
    """A batched GEMM over tiles of rows, each with a copy of its expert's weight.

    How many tiles there can be follows from the shapes, so nothing waits for the GPU, and a few
    tokens dequantize only the experts that they chose.
    """
    dtype, count = _working_dtype(out), len(out)
    values = dequantized_tokens(x, dtype)
    results = out.new_empty(count + 1, out.shape[1])  # the last row takes the tiles' padding
    step = max(_MOST_DEQUANTIZED // weight.codes[0].numel(), 1)
    for experts, rows in zip(*(each.split(step) for each in _tiles(order)), strict=True):
        codes = weight.codes.view(torch.uint8)[experts].view(E4M3)
        right = dequantized(Weight(codes, weight.scales[experts]), dtype).mT
        left = values[rows.clamp(max=count - 1)]
        with without_autocast(out):
            if bias is None:
                products = torch.bmm(left, right)
            else:
                products = torch.baddbmm(bias[experts, None].to(dtype), left, right)
        results[rows] = products.to(out.dtype)
    out.copy_(results[:count])


def _tiles(order: Order) -> tuple[Tensor, Tensor]:
    """Each tile's expert and rows. Padding has the row after the last."""
    ends, count, experts = order.ends.long(), len(order.slots), len(order.ends)
    height = ceil_div(count, experts)
    sizes = ends.diff(prepend=ends.new_zeros(1))
    tile_counts = (sizes + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    tiles = torch.arange(min(count, (count + experts * (height - 1)) // height), device=ends.device)
    owners = torch.searchsorted(tile_ends[:-1], tiles, right=True)
    firsts = (ends - sizes)[owners] + (tiles - (tile_ends - tile_counts)[owners]) * height
    rows = firsts[:, None] + torch.arange(height, device=ends.device)
    return owners, rows.where(rows < ends[owners, None], count)


def _working_dtype(out: Tensor) -> torch.dtype:
    """Tensor cores add 16-bit products in FP32. Most CPUs are faster in FP32 throughout."""
    return out.dtype if out.is_cuda else torch.float32
