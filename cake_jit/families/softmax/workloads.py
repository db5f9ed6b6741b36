"""Workloads and candidates of the `softmax` family. A shape is rows x width."""

import functools
import math

import torch
from torch import Tensor

from cake_jit.families.softmax import op, peers, reference
from cake_jit.families.softmax.multi_token import multi_token_attention
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BOTH, FORWARD, Benchmark
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    normals,
)

_PASSES = {"": op.SOFTMAX, "log_": op.LOG_SOFTMAX, "sparse_": op.SPARSEMAX}
_HEADS = 4
_REFERENCE_VALUES = 2**24  # at a time, since they are float64


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type == "cpu":
        return [(1024, 4096)]
    return [(2**27 // width, width) for width in (256, 4096, 32768, 262144)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    return _workload(form, expect_sizes(shape, "rows x width"), device, options)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    plain, causal = [(37, 5), (67, 72), (3, 20000)], [(3, 37, 37), (2, 72, 72)]
    if device.type == "cuda":  # clusters, and a row that none can keep
        plain += [(5, 1544), (3, 50257), (2, 131072), (2, 600001)]
        causal += [(2, 11, 40000)]
    cases = [_workload(form, shape, device, options) for shape in plain]
    if not form.endswith("log_fwd"):  # infinities have no error by norm
        cases += [_workload(form, shape, device, options, causal=True) for shape in causal]
    return cases


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    has_clusters = torch.cuda.get_device_capability(device) >= (9, 0)
    common = {"max_cluster": [16 if has_clusters else 1], "prefetch_mib": [0, 4]}
    found = every_combination(
        **common, chunks_per_thread=[1, 2, 4], prefetch_in_registers=[True], slice_kib=[16, 32, 64]
    )
    if has_clusters:
        found += every_combination(
            **common,
            row_threads=[256],
            chunks_per_thread=[4 if form.endswith("bwd") else 8],
            resident_threads=[768, 1024],
            cluster_in_registers=[True],
            prefetch_in_registers=[True],
        )
    return found


def _workload(
    form: str, shape: Shape, device: torch.device, options: dict[str, Value], causal: bool = False
) -> Workload:
    kind, dtype = form.removeprefix("softmax.")[:-3], dtype_named(options.get("dtype", "bf16"))
    normal, settings = normals(device, dtype), op.Settings(causal=causal)
    x, tolerance = normal(*shape), max(torch.finfo(dtype).eps, 1e-5)

    def in_pieces(function: Function, *tensors: Tensor) -> list[Tensor]:
        rows = max(_REFERENCE_VALUES // max(math.prod(shape[1:]), 1), 1)
        pieces = zip(*(each.split(rows) for each in tensors), strict=True)
        return [torch.cat([function(kind, causal, *piece).to(dtype) for piece in pieces])]

    results = functools.partial(in_pieces, _result, x)
    if form.endswith("fwd"):
        return Workload.of(_PASSES[kind].forward, (x, settings), results, tolerance=tolerance)
    saved = (*results(), normal(*shape))
    gradient = functools.partial(in_pieces, _gradient, *saved)
    return Workload.of(_PASSES[kind].backward, (*saved, settings), gradient, tolerance=tolerance)


def _result(kind: str, causal: bool, x: Tensor) -> Tensor:
    x = reference.masked(x, causal, -math.inf)
    if kind == "sparse_":
        return reference.sparsemax(x)
    return reference.log_softmax(x) if kind == "log_" else reference.softmax(x)


def _gradient(kind: str, causal: bool, y: Tensor, y_grad: Tensor) -> Tensor:
    """From the rounded result, which is all that backward has."""
    y, y_grad = y.double(), reference.masked(y_grad.double(), causal, 0)
    if kind == "log_":
        return y_grad - y.exp() * y_grad.sum(-1, keepdim=True)
    weights = (y > 0).double() if kind == "sparse_" else y
    mean = (weights * y_grad).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
    return weights * (y_grad - mean)


def _rows(normal: Function, *shape: int) -> dict[str, Tensor]:
    return {"x": normal(*shape)}


def _scores(
    normal: Function, batch: int, length: int, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Tensor]:
    return {
        "scores": normal(batch, _HEADS, length, length, dtype=dtype),
        "weight": normal(_HEADS, _HEADS, 3, 3, dtype=dtype),
        "bias": normal(_HEADS, dtype=dtype),
    }


_TIMED = [FORWARD, BOTH]
_WIDTHS = [(2048, 128), (32768, 1024), (32768, 4096), (2048, 65536), (1024, 262144)]
BENCHMARKS = [
    Benchmark(op.softmax, _rows, _WIDTHS, _TIMED, peers=peers.SOFTMAX),
    Benchmark(op.log_softmax, _rows, [(4096, 50257)], _TIMED, peers=peers.LOG_SOFTMAX),
    Benchmark(op.sparsemax, _rows, [(2048, 1024), (2048, 32768)], _TIMED, peers=peers.SPARSEMAX),
    Benchmark(
        multi_token_attention, _scores, [(2, 32), (2, 1024)], _TIMED, peers=peers.MULTI_TOKEN
    ),
    Benchmark(
        multi_token_attention,
        functools.partial(_scores, dtype=torch.float32),
        [(2, 32), (2, 1024)],
        _TIMED,
        {"sparse": True},
        peers.SPARSE_MULTI_TOKEN,
    ),
]
