"""Our own GEMMs, where a route asks for them and they can address the tensors."""

import functools

import torch
from torch import Tensor

from cake_jit.activation import activation_options, adjustments
from cake_jit.families.gated_mlp.call import Settings, Weights
from cake_jit.jit.load import Binding
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.dispatch import find


def gate_up(
    x: Tensor, weights: Weights, settings: Settings, projected: Tensor | None
) -> Tensor | None:
    """The activation, or None if the general implementation must make it. Fills `projected` too."""
    found = _find("gated_mlp.gate_up", x.device, x.shape[0], x.dtype, settings)
    gate_weight, up_weight, down_weight, *biases, _ = weights
    # That kernel needs the results' rows aligned too.
    if found is None or (found[0] == "gated_gemm.fwd" and down_weight.shape[1] % 8):
        return None
    if up_weight is None:
        gate_weight, up_weight = gate_weight.tensor_split(2)
        biases = biases if biases[0] is None else list(biases[0].tensor_split(2))
    if not _can_address([x, gate_weight, up_weight], biases):
        return None
    out = x.new_empty(x.shape[0], down_weight.shape[1])
    kept = (None, None) if projected is None else halves(projected)
    found[1](x, gate_weight, up_weight, *biases, *adjustments(settings.activation), *kept, out)
    return out


def down(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> bool:
    """Whether it made the GEMM."""
    found = _find("gated_mlp.down", hidden.device, hidden.shape[0], hidden.dtype, None)
    if found is None or not _can_address([hidden, weight], [bias]):
        return False
    found[1](hidden, weight, bias, out)
    return True


def gates_grad(
    grad: Tensor, down_weight: Tensor, settings: Settings, projected: Tensor, recompute: bool
) -> tuple[Tensor, Tensor | None] | None:
    """The gradient of `projected`, and the activation if asked for; or None, as in `gate_up`."""
    found = _find("gated_gemm.bwd", grad.device, grad.shape[0], grad.dtype, settings)
    if found is None or not _can_address([grad, down_weight, *halves(projected)], []):
        return None
    gradient = projected.new_empty(projected.shape)
    hidden = grad.new_empty(grad.shape[0], down_weight.shape[1]) if recompute else None
    found[1](
        grad,
        down_weight,
        *halves(projected),
        *adjustments(settings.activation),
        *halves(gradient),
        hidden,
    )
    return gradient, hidden


def halves(projected: Tensor) -> tuple[Tensor, ...]:
    """Gate and up, from `[2, tokens, width]` or `[tokens, 2 * width]`."""
    return projected.unbind() if projected.dim() == 3 else projected.tensor_split(2, 1)


@functools.lru_cache(4096)
def _find(
    form: str, device: torch.device, tokens: int, dtype: torch.dtype, settings: Settings | None
) -> tuple[str, Binding] | None:
    options = {}
    if settings is not None:
        options = activation_options(settings.activation, settings.match_eager, dtype.itemsize)
    return find(form, device, tokens, dtype=FLOATS[dtype], **options)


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
