"""Workloads and candidates of the `rms_norm` family. A shape is rows x width."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.families.gated_act.reference import quantize
from cake_jit.families.rms_norm import op, reference
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BACKWARD, FORWARD, Benchmark, compiled, external
from cake_jit.ops.shapes import HIDDEN, Draw
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    normals,
)
from cake_jit.routing.table import current_table

_EPS = 1e-6
_SHAPES: list[Shape] = [(4096, 4096), (4096, 8192), (4096, 16384)]


def shapes(form: str, device: torch.device) -> list[Shape]:
    return _SHAPES if device.type == "cuda" else _SHAPES[:1]


def tuning_shapes(form: str, device: torch.device) -> list[Shape]:
    heads: list[Shape] = [(131072, 128)]
    return heads if device.type == "cuda" else [*heads, (16384, 1024), *shapes(form, device)]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    """Decode has no backward, and its share of the floor says little."""
    if draw.held_out or form.endswith("bwd"):
        return draw.by_width(HIDDEN)
    return draw.by_width(HIDDEN) + draw.by_width(HIDDEN, decode=True)


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    _, width = expect_sizes(shape, "rows x width")
    family = current_table().family_of(form)
    given: dict[str, Any] = {**family.forms[form], **family.options.complete(options)}
    normal = normals(device, dtype_named(given["dtype"]))
    x, residual = normal(*shape), normal(*shape) if given["adds"] else None
    weight_dtype = torch.float32 if given["weight"] == "fp32" else x.dtype
    weight = None if given["weight"] == "none" else normal(width, dtype=weight_dtype)
    if given["backward"]:
        return _backward(x, residual, weight, normal(*shape))
    return _forward(x, residual, weight, given)


def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, given: dict[str, Any]
) -> Workload:
    format = None if given["format"] == "none" else given["format"]
    scale = torch.tensor(0.03, device=x.device) if format == "fp8_tensor" else None
    rounds, round_sum = given["round_before_weight"], given["round_sum"]

    def expected() -> list[Tensor]:
        if residual is None:
            results = [reference.rms_norm(x, weight, round_before_weight=rounds)]
        else:
            rounding = {"round_before_weight": rounds, "round_sum": round_sum}
            results = [*reference.add_rms_norm(x, residual, weight, **rounding)]
        if format is not None:
            results[:1] = quantize(results[0], format=format, scale=scale)[::2]
        return results

    settings = op.Settings(_EPS, 0.0, rounds, round_sum, format)
    return Workload.of(op.NORM, (x, residual, weight, scale, settings), expected)


def _backward(x: Tensor, sum_grad: Tensor | None, weight: Tensor | None, grad: Tensor) -> Workload:
    def expected() -> list[Tensor]:
        leaves = [each.double().requires_grad_() for each in (x, weight) if each is not None]
        exact_weight = None if weight is None else leaves[1]
        result = torch.nn.functional.rms_norm(leaves[0], [x.shape[1]], exact_weight, _EPS)
        x_grad, *weight_grad = torch.autograd.grad(result, leaves, grad.double())
        grads = [x_grad if sum_grad is None else x_grad + sum_grad, *weight_grad]
        return [each.to(like) for each, like in zip(grads, (x, weight), strict=False)]

    args = (x, sum_grad, weight, grad, op.Settings(_EPS, 0.0, False), weight is not None)
    return Workload.of(op.BACKWARD, args, expected, tolerance=max(torch.finfo(x.dtype).eps, 1e-5))


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    widths = [32, 416, 40032] if "fp4" in form else [24, 431, 40008]
    return [workload(form, s, device, **options) for s in zip([301, 131, 3], widths, strict=True)]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    held = [1] if size <= 256 else [1, 2, 4, 8]
    shares = every_combination(
        row_threads=[256, 512, 1024], chunks_per_thread=held, resident_threads=[512, 1024]
    )
    hints = every_combination(evict_first_mib=[32, 64], row_ahead=[False, True])
    return [share | hint for share in shares for hint in hints]


def _inputs(normal: Function, rows: int, width: int) -> dict[str, Tensor]:
    return {"x": normal(rows, width), "weight": normal(width)}


def _with_residual(normal: Function, rows: int, width: int) -> dict[str, Tensor]:
    return _inputs(normal, rows, width) | {"residual": normal(rows, width)}


def _eager(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight).to(x.dtype)


_liger = external("liger_kernel.ops.rms_norm:LigerRMSNormFunction.apply")
_PEERS = {"Liger": lambda x, weight: _liger(x, weight, _EPS), "torch.compile": compiled(_eager)}
BENCHMARKS = [
    Benchmark(op.rms_norm, _inputs, _SHAPES, [FORWARD, BACKWARD], peers=_PEERS),
    Benchmark(op.add_rms_norm, _with_residual, _SHAPES, [FORWARD, BACKWARD]),
    Benchmark(op.rms_norm_quantize, _inputs, _SHAPES),
    Benchmark(op.add_rms_norm_quantize, _with_residual, _SHAPES),
]
