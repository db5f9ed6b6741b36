"""Workloads of `group_norm`. A shape is samples x groups x channels in a group x positions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.families.group_norm import op, reference
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BACKWARD, FORWARD, Benchmark, compiled, external
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    gradients_in_float64,
    normals,
)

_EPS = 1e-5


def shapes(form: str, device: torch.device) -> list[Shape]:
    return [(8, 32, 10, 16384)] if device.type == "cuda" else [(2, 32, 10, 4096)]


def workload(
    form: str, shape: Shape, device: torch.device, channels_last: bool = False, **options: Value
) -> Workload:
    samples, groups, width, positions = expect_sizes(
        shape, "samples x groups x a group's channels x positions"
    )
    channels = groups * width
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    size = (samples, positions, channels) if channels_last else (samples, channels, positions)
    x, weight, bias = normal(*size), normal(channels), normal(channels)
    settings, tolerance = op.Settings(groups, _EPS, channels_last), torch.finfo(x.dtype).eps
    tolerance = max(tolerance, 1e-5)

    def swapped(x: Tensor) -> Tensor:
        return x.mT if channels_last else x

    def exact(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return swapped(reference.group_norm(swapped(x), groups, weight, bias, _EPS))

    def stats() -> Tensor:
        variance, mean = torch.var_mean(reference.by_group(swapped(x), groups), -1, correction=0)
        return torch.stack([mean, mean - mean.float(), (variance + _EPS).rsqrt()], -1).float()

    def results() -> list[Tensor]:
        return [exact(x, weight, bias), stats()]

    def gradients() -> list[Tensor]:
        return [each.to(x.dtype) for each in gradients_in_float64(exact, [x, weight, bias], [grad])]

    if form.endswith("fwd"):
        return Workload.of(op.NORM, (x, weight, bias, settings), results, tolerance=tolerance)
    grad = normal(*size)
    args = (x, weight, stats(), grad, settings, True, True, x.dtype == torch.float32)
    return Workload.of(op.BACKWARD, args, gradients, tolerance=tolerance)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """Many groups to a tile, a split by positions and one by channels, with whole runs and not."""
    sizes = [(37, 70, 4, 24), (3, 7, 3, 49), (2, 4, 10, 9000), (2, 2, 3, 20011), (2, 1, 600, 72)]
    return [
        workload(form, size, device, last, **options) for size in sizes for last in (False, True)
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    return every_combination(
        whole_kib=[64, 100],
        part_kib=[32, 46, 64],
        evict_first_mib=[0, 48],
        prefetch_percent=[0, 60],
    )


def _benchmark(sizes: list[Shape], case: str, groups: int = 32) -> Benchmark:
    def inputs(normal: Function, samples: int, channels: int, *rest: int) -> dict[str, Tensor]:
        x = normal(samples, channels, *rest)
        if case == "channels last":
            x = x.contiguous(memory_format=torch.channels_last)
        return {"x": x, "weight": normal(channels), "bias": normal(channels)}

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.group_norm(x, groups, weight, bias, _EPS)

    def liger(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        apply = external("liger_kernel.ops.group_norm:LigerGroupNormFunction.apply")
        result: Tensor = apply(x, weight, bias, len(weight), groups, _EPS)
        return result

    peers = {"eager": eager, "torch.compile": compiled(eager), "Liger": liger}
    passes = [FORWARD, BACKWARD]
    return Benchmark(op.group_norm, inputs, sizes, passes, {"groups": groups}, peers, case=case)


_IMAGES: list[Shape] = [(8, 320, 128, 128), (2, 512, 256, 256)]

BENCHMARKS = [
    _benchmark([(128, 512, 512)], "", groups=128),
    _benchmark(_IMAGES, ""),
    _benchmark(_IMAGES, "channels last"),
]
