"""Our own products, where a route asks for them and they can address the tensors."""

import functools

import torch
from torch import Tensor

from cake_jit.jit.load import Binding
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.gated_act.call import activation_options, adjustments
from cake_jit.ops.gated_mlp.call import Settings, Weights
from cake_jit.routing.dispatch import find


def gate_up(
    x: Tensor, weights: Weights, settings: Settings, projected: Tensor | None
) -> Tensor | None:
    """The activation, or None if the general way must make it. Fills `projected` too."""
    binding = _binding("gated_mlp.gate_up", x.device, len(x), x.dtype, settings)
    if binding is None:
        return None
    gate_weight, up_weight, down_weight, *biases, _ = weights
    if up_weight is None:
        gate_weight, up_weight = gate_weight.tensor_split(2)
        biases = biases if biases[0] is None else list(biases[0].tensor_split(2))
    if not _can_address([x, gate_weight, up_weight], biases):
        return None
    out = x.new_empty(len(x), down_weight.shape[1])
    kept = (None, None) if projected is None else halves(projected)
    binding(x, gate_weight, up_weight, *biases, *adjustments(settings.activation), *kept, out)
    return out


def down(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> bool:
    """Whether it made the product."""
    binding = _binding("gated_mlp.down", hidden.device, len(hidden), hidden.dtype, None)
    if binding is None or not _can_address([hidden, weight], [bias]):
        return False
    binding(hidden, weight, bias, out)
    return True


def halves(projected: Tensor) -> tuple[Tensor, ...]:
    """Gate and up, from `[2, tokens, width]` or `[tokens, 2 * width]`."""
    return projected.unbind() if projected.dim() == 3 else projected.tensor_split(2, 1)


@functools.lru_cache(4096)
def _binding(
    form: str, device: torch.device, tokens: int, dtype: torch.dtype, settings: Settings | None
) -> Binding | None:
    options = (
        activation_options(settings.activation, settings.match_eager, dtype) if settings else {}
    )
    found = find(form, device, tokens, dtype=FLOATS[dtype], **options)
    return found[1] if found else None


def _can_address(matrices: list[Tensor], biases: list[Tensor | None]) -> bool:
    for matrix in matrices:
        (row_stride, stride), width = matrix.stride(), matrix.shape[1]
        if (
            stride != 1
            or not width
            or (width | row_stride | matrix.data_ptr() // 2) % 8
            or matrix.is_neg()
        ):
            return False
    return all(bias is None or (bias.is_contiguous() and not bias.is_neg()) for bias in biases)
