"""Workloads of `neighborhood_attention`. A shape is batch x heads x length x dim."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.families.neighborhood_attention import op, reference
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BOTH, FORWARD, Benchmark, compiled, external
from cake_jit.ops.shapes import Draw
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    gradients_in_float64,
    normals,
)

_WINDOW = 7
# Liger's benchmarks have heads of 64, and the 32 heads of 128 of Llama 3 8B.
_SHAPES: list[Shape] = [(2, 8, 4096, 64), (2, 32, 4096, 128)]
_HEADS = {512: 32, 1024: 64, 3072: 96, 4096: 128, 2048: 256}  # a head's width, by the layer's


def shapes(form: str, device: torch.device) -> list[Shape]:
    return _SHAPES if device.type == "cuda" else [(1, 8, 1024, 64)]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    found = [each for width in _HEADS for each in draw.by_width([width])[:2]]
    return [(1, width // _HEADS[width], length, _HEADS[width]) for length, width in found]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    return with_window(form, shape, _WINDOW, 1, device, options)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """Ragged tiles and chains, windows of one step and of several, and an unaligned head."""
    cases = [
        ((2, 3, 301, 128), 7, 1),
        ((1, 2, 203, 48), 13, 3),
        ((2, 1, 150, 64), 41, 2),
        ((1, 2, 70, 37), 9, 1),
    ]
    return [with_window(form, *case, device, options) for case in cases]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    return every_combination(
        threads=[128, 256],
        cols_per_thread=[cols for cols in (4, 8, 16) if size <= 32 * cols],
        tile_rows=[32, 64, 128],
        resident_threads=[384, 512, 768, 1024],
        rows_in_flight=[4, 8],
    )


def with_window(
    form: str,
    shape: Shape,
    window: int,
    dilation: int,
    device: torch.device,
    options: dict[str, Value],
) -> Workload:
    sizes = expect_sizes(shape, "batch x heads x length x dim")
    dtype = dtype_named(options.get("dtype", "bf16"))
    normal, settings = normals(device, dtype), op.Settings(window, dilation)
    inputs = [normal(*sizes) for _ in "qkv"]
    attend = partial(reference.neighborhood_attention, window=window, dilation=dilation)
    of = partial(Workload.of, tolerance=max(torch.finfo(dtype).eps, 1e-5))
    if form.endswith("fwd"):
        return of(op.ATTENTION, (*inputs, settings), lambda: [attend(*inputs)])

    out_grad = normal(*sizes)

    def expected() -> list[Tensor]:
        return [each.to(dtype) for each in gradients_in_float64(attend, inputs, [out_grad])]

    return of(op.BACKWARD, (*inputs, out_grad, settings), expected)


def _inputs(normal: Function, *shape: int) -> dict[str, Tensor]:
    return {name: normal(*shape) for name in "qkv"}


@cache
def _band(length: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    return (positions[:, None] - positions).abs() <= _WINDOW // 2


def _by_diagonals(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Shifted slices of k and v, which compile to kernels that are linear in the length too."""
    length, radius = q.shape[2], _WINDOW // 2
    k, v = (F.pad(x, (0, 0, radius, radius)) for x in (k, v))
    products = [(q.float() * k[:, :, i : i + length]).sum(-1) for i in range(_WINDOW)]
    keys = torch.arange(length, device=q.device)[:, None] + torch.arange(_WINDOW, device=q.device)
    is_padding = (keys < radius) | (keys >= length + radius)
    scores = torch.stack(products, -1) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(is_padding, -torch.inf).softmax(-1)
    terms = [weights[..., i, None] * v[:, :, i : i + length] for i in range(_WINDOW)]
    out: Tensor = sum(terms[1:], terms[0])
    return out.to(q.dtype)


def _eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, _band(q.shape[2], q.device))


_liger = external(
    "liger_kernel.ops.fused_neighborhood_attention:LigerFusedNeighborhoodAttentionFunction.apply"
)
_PEERS: dict[str, Function] = {
    "eager": _eager,
    "torch.compile": compiled(_by_diagonals),
    "Liger": lambda q, k, v: _liger(q, k, v, _WINDOW, 1, None),
}
BENCHMARKS = [
    Benchmark(
        op.neighborhood_attention, _inputs, _SHAPES, [FORWARD, BOTH], {"window": _WINDOW}, _PEERS
    )
]
