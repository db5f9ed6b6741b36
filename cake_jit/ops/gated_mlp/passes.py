"""Forward and backward on real tensors: in either precision, and in chunks of tokens."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cake_jit.ops.arguments import as_matrix, without_autocast
from cake_jit.ops.gated_mlp import fp8, native
from cake_jit.ops.gated_mlp.call import Needs, Settings, Weights

CHUNK_TOKENS = 8192  # with `recompute`


def new_projected(x: Tensor, weights: Weights, settings: Settings, keep: bool) -> Tensor:
    """What forward keeps for backward: gate and up, or nothing."""
    if not keep:
        return x.new_empty(0)
    way = fp8 if settings.precision == "fp8" else native
    projected: Tensor = way.new_projected(x, weights, math.prod(x.shape[:-1]))
    return projected


def forward(
    x: Tensor, weights: Weights, settings: Settings, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and if `keep` gate and up."""
    shape, tokens = (*x.shape[:-1], len(weights.down_weight)), as_matrix(x)
    with without_autocast(x):
        if settings.precision == "fp8" and not (settings.recompute and len(tokens) > CHUNK_TOKENS):
            mlp = fp8.Fp8Mlp(tokens, weights, settings)
            kept = mlp.project()
            return _own(mlp.finish(kept), shape), kept if keep else None

        out = x.new_empty(shape)
        projected = native.new_projected(x, weights, len(tokens)) if keep else None
        for chunk, rows in _chunks(settings, tokens, as_matrix(out)):
            if settings.precision == "fp8":
                mlp = fp8.Fp8Mlp(chunk, weights, settings)
                rows.copy_(mlp.finish(mlp.project()))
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
    of_x, chunks = [], list(_chunks(settings, as_matrix(x), as_matrix(grad).contiguous()))
    with without_autocast(x):
        for chunk, rows in chunks:
            if settings.precision == "fp8":
                mlp = fp8.Fp8Mlp(chunk, weights, settings)
                found = mlp.backward(mlp.project() if projected is None else projected, rows, needs)
            else:
                found = native.backward(chunk, weights, settings, projected, rows, needs)
            of_x += [found.pop("x")] if needs.x else []
            while found:
                name, term = found.popitem()
                totals[name] = (
                    totals[name].add_(term)
                    if name in totals
                    else term.float()
                    if len(chunks) > 1
                    else term
                )
    if needs.x:
        totals["x"] = (torch.cat(of_x) if len(of_x) > 1 else of_x[0]).reshape(x.shape)
    wanted = [name for name, needed in zip(Needs._fields, needs, strict=True) if needed]
    return [totals[name].to(x.dtype).contiguous() for name in wanted]


def _chunks(settings: Settings, first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if not settings.recompute:
        return iter([(first, second)])
    return zip(first.split(CHUNK_TOKENS), second.split(CHUNK_TOKENS), strict=True)


def _own(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a new tensor into one that autograd does not take for a view."""
    result: Tensor = torch.ops.aten._unsafe_view.default(matrix.contiguous(), shape)
    return result
