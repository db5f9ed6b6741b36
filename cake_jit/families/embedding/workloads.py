"""Workloads of the `embedding` family. A shape is tokens x rows x width."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cake_jit.families.embedding import op, reference
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BACKWARD, BOTH, FORWARD, Benchmark, compiled, external
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    expect_sizes,
    gradients_in_float64,
    normals,
)

_BERT, _LLAMA_3 = (16384, 30522, 768), (8192, 128256, 4096)


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type != "cuda":
        return [(2048, 8192, 768)]
    return [_BERT, (8192, 32000, 4096)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    tokens, rows, width = expect_sizes(shape, "tokens x rows x width")
    return _looked_up(form, _uniform_ids(tokens, rows, device), rows, width, None, options)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    # Row r has `counts[r]` tokens, which gives trees of no level, one, two and three.
    counts = torch.tensor([0, 1, 15, 16, 31, 32, 33, 0, 257, 273, 4200, 700, 2])
    shuffle = torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
    skewed = torch.repeat_interleave(counts)[shuffle].to(device)
    return [
        _looked_up(form, _uniform_ids(1, 1, device), 1, 1, None, options),
        _looked_up(form, _uniform_ids(301, 173, device), 173, 1096, 5, options),
        _looked_up(form, _uniform_ids(1001, 70001, device).int(), 70001, 11, None, options),
        _looked_up(form, skewed, len(counts), 40, -2, options),
    ]


def _uniform_ids(tokens: int, rows: int, device: torch.device) -> Tensor:
    return torch.randint(rows, (tokens,), generator=torch.Generator().manual_seed(0)).to(device)


def _zipf_ids(tokens: int, rows: int, device: torch.device) -> Tensor:
    """As in text, the nth most frequent id has a share of the tokens that falls as 1 / n."""
    generator = torch.Generator().manual_seed(0)
    ranks = (rows ** torch.rand(tokens, generator=generator)).long() - 1
    return torch.randperm(rows, generator=generator)[ranks].to(device)


def _looked_up(
    form: str,
    ids: Tensor,
    rows: int,
    width: int,
    padding_idx: int | None,
    options: dict[str, Value],
) -> Workload:
    normal = normals(ids.device, dtype_named(options.get("dtype", "bf16")))
    weight = normal(rows, width)
    look_up = functools.partial(reference.embedding, ids, padding_idx=padding_idx)
    if form.endswith("fwd"):
        return Workload.of(op.FORWARD, (ids, weight, padding_idx), lambda: [look_up(weight)])
    grad = normal(len(ids), width)
    return Workload.of(
        op.BACKWARD,
        (ids, grad, rows, padding_idx),
        lambda: [gradients_in_float64(look_up, [weight], [grad])[0].to(grad)],
        tolerance=max(torch.finfo(grad.dtype).eps / 8, 1e-6),
    )


def _inputs(
    normal: Function, tokens: int, rows: int, width: int, dtype: torch.dtype, ids: Function
) -> dict[str, Tensor]:
    weight = normal(rows, width, dtype=dtype)
    return {"ids": ids(tokens, rows, weight.device), "weight": weight}


def _unused_rows(ids: Tensor, weight: Tensor) -> int:
    return (len(weight) - len(ids.unique())) * weight[0].nbytes


def _liger(ids: Tensor, weight: Tensor) -> Any:
    return external("liger_kernel.ops:LigerEmbeddingFunction.apply")(weight, ids)


def _eager(ids: Tensor, weight: Tensor) -> Tensor:
    return functional.embedding(ids, weight)


def _benchmarks(
    dtype: torch.dtype, shapes: list[Shape], case: str, ids: Function = _uniform_ids
) -> list[Benchmark]:
    """The floor counts the rows that forward reads. Backward reads none."""
    peers = {"eager": _eager, "torch.compile": compiled(_eager), "Liger": _liger}
    inputs = functools.partial(_inputs, dtype=dtype, ids=ids)
    benchmark = Benchmark(op.embedding, inputs, shapes, peers=peers, case=case)
    return [
        benchmark._replace(passes=[FORWARD, BOTH], unread=_unused_rows),
        benchmark._replace(passes=[BACKWARD], unread=lambda ids, weight: weight.nbytes),
    ]


BENCHMARKS = [
    *_benchmarks(torch.bfloat16, [_BERT, _LLAMA_3], ""),
    *_benchmarks(torch.bfloat16, [_BERT], "zipf", _zipf_ids),
    *_benchmarks(torch.float32, [(16384, 1024, 768), (16384, 131072, 4096)], "fp32"),
]
