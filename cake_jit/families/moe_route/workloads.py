"""Workloads of the `moe_route` family. A shape is tokens x experts."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.families.moe_route import op, reference
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import Benchmark, compiled
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    expect_sizes,
    gradients_in_float64,
    normals,
)

_DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def shapes(form: str, device: torch.device) -> list[Shape]:
    return [(tokens, 128) for tokens in (1, 256, 8192)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    tokens, experts = expect_sizes(shape, "tokens x experts")
    return _routed(form, (tokens, experts, min(experts, 8)), device, options)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    cases = [
        _routed(form, (37, 5, 2), device, options, renormalize=False),
        _routed(form, (19, 4096, 40), device, options),
        _routed(form, (67, 256, 8), device, options, has_bias=True, **_DEEPSEEK),
    ]
    return [*cases, _padded(device, options)] if form.endswith("fwd") else cases


def _padded(device: torch.device, options: dict[str, Value]) -> Workload:
    logits = normals(device, dtype_named(options.get("dtype", "bf16")))(21, 128)
    padding = torch.arange(len(logits), device=device) % 3 == 1

    def expected() -> list[Tensor]:
        weights, ids = reference.moe_route(logits, 8)
        return [weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)]

    args = (logits, None, padding, op.Settings(8))
    return Workload.of(op.PADDED, args, expected, tolerance=1e-6)


def _routed(
    form: str,
    shape: Shape,
    device: torch.device,
    options: dict[str, Value],
    has_bias: bool = False,
    **keywords: Any,
) -> Workload:
    tokens, experts, top_k = shape
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    logits, settings = normal(tokens, experts), op.Settings(top_k, **keywords)
    bias = normal(experts, dtype=torch.float32) / 8 if has_bias else None

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        return reference.moe_route(logits, top_k, bias=bias, **keywords)

    if form.endswith("fwd"):
        return Workload.of(
            op.ROUTE, (logits, bias, settings), lambda: route(logits), tolerance=1e-6
        )
    grad = normal(tokens, top_k, dtype=torch.float32)
    return Workload.of(
        op.BACKWARD,
        (logits, route(logits)[1], grad, settings),
        lambda: [gradients_in_float64(lambda x: route(x)[0], [logits], [grad])[0].to(logits)],
        tolerance=max(torch.finfo(logits.dtype).eps, 1e-5),
    )


def _inputs(normal: Function, tokens: int, experts: int) -> dict[str, Tensor]:
    return {"logits": normal(tokens, experts)}


def _eager(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(8)
    return weights / weights.sum(-1, keepdim=True), ids


BENCHMARKS = [
    Benchmark(
        op.moe_route,
        _inputs,
        [(tokens, 128) for tokens in (1, 256, 8192)],
        options={"top_k": 8},
        peers={"eager": _eager, "torch.compile": compiled(_eager)},
    )
]
