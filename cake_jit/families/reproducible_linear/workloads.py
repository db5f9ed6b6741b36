"""Workloads and candidates of the `reproducible_linear` family. A shape is M x N x K."""

import torch
from torch import Tensor

from cake_jit.families.reproducible_linear import reference
from cake_jit.families.reproducible_linear.op import LINEAR, reproducible_linear
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import Benchmark
from cake_jit.ops.shapes import HIDDEN, Draw
from cake_jit.ops.workload import Shape, Workload, every_combination, expect_sizes, normals

_REFERENCE_PRODUCTS = 2**31  # beyond this many, the CPU's kernel stands in for the reference


def shapes(form: str, device: torch.device) -> list[Shape]:
    tokens = [1, 2, 4, 8] if form.endswith("narrow") else [16, 32, 64, 256, 4096]
    return [(each, 4096, 4096) for each in (tokens if device.type == "cuda" else tokens[:1])]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    """Attention's square projections, of widths at which the reference stays quick."""
    least, most = (0, 8) if form.endswith("narrow") else (8, 1024)
    return draw.by_tokens([(each, each) for each in HIDDEN if 2048 <= each <= 5120], least, most)


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    tokens, features, depth = expect_sizes(shape, "M x N x K")
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    x = normal(tokens, depth)
    weight = normal(features, depth, dtype=dtype_named(options.get("weight_dtype", "bf16")))

    def expected() -> list[Tensor]:
        if tokens * features * depth <= _REFERENCE_PRODUCTS:
            return [reference.reproducible_linear(x, weight)]
        return [reproducible_linear(x.cpu(), weight.cpu()).to(device)]

    return Workload.of(LINEAR, (x, weight, None), expected, flops=2 * tokens * features * depth)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [workload(form, shape, device, **options) for shape in [(3, 5, 431), (131, 140, 4648)]]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    if form.endswith("narrow"):
        tokens = [min(1 << (size - 1).bit_length(), 16)]
        return every_combination(
            thread_tokens=tokens,
            thread_features=[2, 4],
            slices=[4, 8],
            loads=[1, 2],
            resident_ctas=[1, 2, 4],
        )
    tiles = [
        (16, 32, 4, 4, 16),
        (16, 64, 4, 8, 8),
        (32, 32, 4, 8, 8),
        (32, 32, 4, 8, 16),
        (64, 32, 8, 8, 8),
    ]
    tiles += [
        (64, 32, 8, 8, 16),
        (64, 64, 8, 8, 4),
        (128, 64, 8, 8, 2),
        (128, 128, 8, 8, 1),
        (128, 128, 16, 8, 1),
    ]
    names = ["tile_tokens", "tile_features", "thread_tokens", "thread_features", "slices"]
    fitting = [tile for tile in tiles if tile[0] < 2 * max(size, 16)]
    return [
        dict(zip(names, tile, strict=True), resident_ctas=each)
        for tile in fitting
        for each in (1, 2)
    ]


_WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336)]
BENCHMARKS = [
    Benchmark(
        reproducible_linear,
        lambda normal, m, n, k: {"x": normal(m, k), "weight": normal(n, k)},
        [(m, *weight) for weight in _WEIGHTS for m in (1, 2, 4, 16, 32, 64, 512, 4096)],
        peers={"eager": lambda x, weight: x.float() @ weight.float().t()},
        flops=lambda m, n, k: 2 * m * n * k,
    )
]
