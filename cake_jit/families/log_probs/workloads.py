"""Workloads and candidates of the `log_probs` family.

A shape is rows x classes. For `finish`, each 256 classes are a part, as a GEMM's tiles are.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.head_gemm.head import PARTIAL_CLASSES, PARTIAL_WORDS
from cake_jit.families.log_probs import peers, reference
from cake_jit.families.log_probs.call import EXTRAS, checked_settings, new_results
from cake_jit.families.log_probs.op import linear_log_probs, token_log_probs
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BOTH, FORWARD, Benchmark
from cake_jit.ops.shapes import VOCABULARIES, Draw
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    gradients_in_float64,
    normals,
)

_SOFTCAP = 30.0
_REFERENCE_ROWS = 256  # at a time, since they are float64
_TOLERANCE = 1e-5


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type == "cpu":
        return [(8192, 4096)]
    if form.endswith("finish"):
        return [(2048, 131072)]
    return [(8192, classes) for classes in (4096, 16384, 32768, 65536, 131072)]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    return [] if form.endswith("finish") else draw.by_width(VOCABULARIES)


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    """The gradient goes to a buffer of its own, so that every call has the same input."""
    rows, classes = expect_sizes(shape, "rows x classes")
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    softcap = _SOFTCAP if options.get("capped") else None
    logits = normal(rows, classes).add_(1)  # so that a row's mean does not cancel
    target = torch.arange(rows, device=device) * 7919 % classes
    first = (target, -100, 0, 1.0, softcap, 1.0)

    def by_rows(function: Function, *more: Tensor) -> Tensor:
        pieces = zip(
            *(each.split(_REFERENCE_ROWS) for each in (logits, target, *more)), strict=True
        )
        return torch.cat([function(*piece, softcap=softcap) for piece in pieces])

    if form.endswith("stats"):
        all_extras = bool(options.get("all_extras"))

        def partials() -> list[Tensor]:
            return [by_rows(functools.partial(partial_of, all_extras=all_extras))]

        out = torch.empty(rows, PARTIAL_WORDS, device=device)
        return Workload(classes, (*first, logits), [out], partials, _TOLERANCE, rows=rows)

    if form.endswith("finish"):

        def results() -> list[Tensor]:
            log_probs, entropy, predicted, *rest = by_rows(_results).unbind(1)
            return [by_rows(_softmax), log_probs, entropy, predicted.long(), *rest]

        parts = by_rows(_partials).transpose(0, 1).contiguous()
        outputs = new_results(target, checked_settings(EXTRAS, 1.0, 1.0, None, -100, None, 0, 0))
        return Workload(classes, (*first, parts, classes), outputs, results, _TOLERANCE)

    upstream = normal(2, rows, dtype=torch.float32).unbind()
    return Workload(
        classes,
        (*first, logits, by_rows(_softmax), *upstream),
        [torch.empty_like(logits)],
        lambda: [by_rows(_gradient, *upstream)],
        max(torch.finfo(logits.dtype).eps, _TOLERANCE),
        rows=rows,
    )


def partial_of(
    logits: Tensor, target: Tensor, softcap: float | None, all_extras: bool = True, first: int = 0
) -> Tensor:
    """The `TokenPartial` of each row, for the classes from `first` on."""
    y = logits.double() if softcap is None else (logits.double() / softcap).tanh()
    is_target = first + torch.arange(y.shape[1], device=y.device) == target[:, None]
    distance = (y - y.amax(1, keepdim=True)) * (softcap or 1)
    exps = distance.exp().masked_fill(is_target, 0)
    fields = [
        y.amax(1),
        (y * is_target).sum(1),
        exps.sum(1),
        (exps * distance).sum(1) / math.log(2),
    ]
    best, predicted = logits.max(1)
    extras = [
        exps.square().sum(1),
        y.sum(1) / 2**32,
        best,
        (first + predicted).int().view(torch.float32),
    ]
    if not all_extras:
        extras = [torch.full_like(best, value) for value in (0, 0, -math.inf, 0)]
    return torch.stack([each.float() for each in (*fields, *extras)], 1)


def _partials(logits: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    parts = enumerate(logits.split(PARTIAL_CLASSES, 1))
    found = [partial_of(part, target, softcap, first=i * PARTIAL_CLASSES) for i, part in parts]
    return torch.stack(found, 1)


def _softmax(logits: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    """The `RowSoftmax` of each row."""
    largest, own, exp_sum, exponent_sum = (
        partial_of(logits, target, softcap)[:, :4].double().unbind(1)
    )
    exponent = (own - largest) * (softcap or 1) / math.log(2)
    mean = (exponent_sum + exponent.exp2() * exponent) / (exp_sum + exponent.exp2())
    return torch.stack([largest, own, exp_sum, mean], 1).float()


def _results(logits: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    stats = reference.token_log_probs(logits, target, extras=EXTRAS, softcap=softcap)
    return torch.stack([each.double() for each in stats if each is not None], 1)


def _gradient(logits: Tensor, target: Tensor, *upstream: Tensor, softcap: float | None) -> Tensor:
    def forward(exact: Tensor) -> Sequence[Any]:
        return reference.token_log_probs(exact, target, extras=["entropy"], softcap=softcap)[:2]

    return gradients_in_float64(forward, [logits], upstream)[0].to(logits.dtype)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [
        workload(form, shape, device, **options) for shape in [(37, 5), (19, 5003), (3, 150001)]
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu" or form.endswith("finish"):
        return [{}]
    return every_combination(threads=[128, 256, 512], loads=[2, 4], resident_threads=[1024, 1536])


def _logits(normal: Function, rows: int, classes: int) -> dict[str, Tensor]:
    logits = normal(rows, classes)
    return {"logits": logits, "target": torch.randint(classes, (rows,), device=logits.device)}


def _projection(normal: Function, rows: int, width: int, classes: int) -> dict[str, Tensor]:
    hidden, weight = normal(rows, width), normal(classes, width) * width**-0.5
    target = torch.randint(classes, (rows,), device=hidden.device)
    return {"hidden": hidden, "weight": weight, "target": target}


_ENTROPY = {"extras": ("entropy",)}
BENCHMARKS = [
    Benchmark(
        token_log_probs,
        _logits,
        [(8192, classes) for classes in (4096, 32768, 128256)],
        [FORWARD, BOTH],
        _ENTROPY,
        peers.FROM_LOGITS,
    ),
    Benchmark(
        linear_log_probs,
        _projection,
        [(8192, 896, 32000), (8192, 4096, 128256)],
        [FORWARD, BOTH],
        _ENTROPY,
        peers.LINEAR,
        flops=lambda rows, width, classes: 2 * rows * width * classes,
    ),
    Benchmark(
        linear_log_probs,
        _projection,
        [(8192, 4096, 128256)],
        [BOTH],
        _ENTROPY | {"recompute": True},
    ),
]
