"""Forward and backward on real tensors: in either precision, and in chunks of tokens."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.gated_mlp import fp8, native
from cake_jit.families.gated_mlp.call import Needs, Settings, Weights
from cake_jit.ops.arguments import without_autocast
from cake_jit.ops.views import as_matrix, rows_of

CHUNK_TOKENS = 8192  # with `recompute`


def new_projected(x: Tensor, weights: Weights, settings: Settings) -> Tensor:
    """What forward keeps for backward: gate and up."""
    if settings.precision == "fp8":
        return fp8.new_projected(x, weights, rows_of(x))
    return native.new_projected(x, weights, rows_of(x))


def new_gradients(*args: Any) -> list[Tensor]:
    """The fake of a backward op, which takes the tensors of `Needs` first and `needs` last."""
    pairs = zip(args, args[-1], strict=False)
    return [tensor.new_empty(tensor.shape) for tensor, is_needed in pairs if is_needed]


def forward(
    x: Tensor, weights: Weights, settings: Settings, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and if `keep` gate and up."""
    shape, tokens = (*x.shape[:-1], weights.down_weight.shape[0]), as_matrix(x)
    with without_autocast(x):
        if settings.precision == "fp8" and not (
            settings.recompute and tokens.shape[0] > CHUNK_TOKENS
        ):
            result, kept = fp8.Fp8Mlp(tokens, weights, settings).forward(keep)
            return _own(result, shape), kept

        out = x.new_empty(shape)
        projected = native.new_projected(x, weights, tokens.shape[0]) if keep else None
        for chunk, rows in _chunks(settings, tokens, as_matrix(out)):
            if settings.precision == "fp8":
                rows.copy_(fp8.Fp8Mlp(chunk, weights, settings).forward(keep=False)[0])
            else:
                native.forward(chunk, weights, settings, rows, projected)
        return out, projected


def backward(
    x: Tensor,
    weights: Weights,
    settings: Settings,
    projected: Tensor | None,
    grad: Tensor,
    needs: Needs,
) -> list[Tensor]:
    """The gradients that are needed, in order. Those of several chunks are added in FP32."""
    totals: dict[str, Tensor] = {}
    x_grads, chunks = [], list(_chunks(settings, as_matrix(x), as_matrix(grad).contiguous()))
    with without_autocast(x):
        for chunk, rows in chunks:
            if settings.precision == "fp8":
                mlp = fp8.Fp8Mlp(chunk, weights, settings)
                found = mlp.backward(mlp.project() if projected is None else projected, rows, needs)
            else:
                found = native.backward(chunk, weights, settings, projected, rows, needs)
            if needs.x:
                x_grads.append(found.pop("x"))
            while found:  # so that each term is freed as soon as it is added
                name, term = found.popitem()
                if name in totals:
                    totals[name].add_(term)
                else:
                    totals[name] = term.float() if len(chunks) > 1 else term
    if needs.x:
        totals["x"] = (torch.cat(x_grads) if len(chunks) > 1 else x_grads[0]).reshape(x.shape)
    return [totals[name].to(x.dtype).contiguous() for name in needs.names()]


def _chunks(settings: Settings, first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if not settings.recompute:
        return iter([(first, second)])
    return zip(first.split(CHUNK_TOKENS), second.split(CHUNK_TOKENS), strict=True)


def _own(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a new tensor into one that autograd does not take for a view."""
    result: Tensor = torch.ops.aten._unsafe_view.default(matrix.contiguous(), shape)
    return result
