"""Workloads and candidates of the `rms_norm` family. A shape is rows x width."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.families.gated_act.reference import quantize
from cake_jit.families.rms_norm import grouped, layer_norm, op, peers, reference
from cake_jit.families.rms_norm.call import dtype_of
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BACKWARD, FORWARD, Benchmark
from cake_jit.ops.op import Op
from cake_jit.ops.shapes import HIDDEN, Draw
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    gradients_in_float64,
    normals,
)
from cake_jit.routing.table import current_table

_EPS = 1e-6
_SHAPES: list[Shape] = [(4096, 4096), (4096, 8192), (4096, 16384)]
_WIDTHS: list[Shape] = [(262144, 128), (65536, 1024), *_SHAPES, (4096, 32768), (4096, 65536)]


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
    if given["kind"] != "rms":
        return _of_other_kind(x, residual, weight, given, normal)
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
    def exact(x: Tensor, weight: Tensor | None) -> Tensor:
        return F.rms_norm(x, x.shape[1:], weight, _EPS)

    args = (x, sum_grad, weight, grad, op.Settings(_EPS, 0.0, False), weight is not None)
    return _of_gradients(op.BACKWARD, args, exact, [x, weight], grad, sum_grad)


def _of_other_kind(
    x: Tensor, added: Tensor | None, weight: Tensor | None, given: dict[str, Any], normal: Function
) -> Workload:
    grad = normal(*x.shape) if given["backward"] else None
    if given["kind"] == "layer":
        bias = normal(x.shape[1], dtype=dtype_of(weight) or x.dtype) if given["bias"] else None
        return _layer_norm(x, added, weight, bias, grad, given["round_sum"])
    gate = normal(*x.shape) if given["kind"] == "gated" else None
    # Where they can be, the rows are two groups, each as wide as the shape says.
    groups = 2 - len(x) % 2
    x = x.view(len(x) // groups, -1)
    gate, grad = (each if each is None else each.view_as(x) for each in (gate, grad))
    weight = weight if weight is None else torch.cat([weight, weight.flip(0)][:groups])
    rounds = given["round_before_weight"] and grad is None
    settings = grouped.Settings(_EPS, 0.0, rounds, given["gate_first"], x.shape[1] // groups)
    return _grouped(x, gate, weight, grad, settings)


def _layer_norm(
    x: Tensor,
    added: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    grad: Tensor | None,
    round_sum: bool,
) -> Workload:
    def expected() -> Sequence[Tensor]:
        if added is None:
            return [reference.layer_norm(x, weight, bias, _EPS)]
        return reference.add_layer_norm(x, added, weight, bias, _EPS, round_sum=round_sum)

    def exact(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.layer_norm(x, x.shape[1:], weight, None, _EPS) + (0 if bias is None else bias)

    settings = layer_norm.Settings(_EPS, 0.0, round_sum)
    if grad is None:
        return Workload.of(layer_norm.NORM, (x, added, weight, bias, settings), expected)
    args = (x, added, weight, grad, settings, bias is not None, True)
    return _of_gradients(layer_norm.BACKWARD, args, exact, [x, weight, bias], grad, added)


def _grouped(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    grad: Tensor | None,
    settings: grouped.Settings,
) -> Workload:
    def expected() -> list[Tensor]:
        return [reference.rms_norm(x, weight, gate=gate, **settings._asdict())]

    def exact(x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
        gating = 1 if gate is None else F.silu(gate)
        before, after = (gating, 1) if settings.gate_first else (1, gating)
        groups = (x * before).unflatten(1, (-1, settings.group_size))
        result = F.rms_norm(groups, groups.shape[2:], None, _EPS).flatten(1) * after
        return result if weight is None else result * weight

    if grad is None:
        return Workload.of(grouped.NORM, (x, gate, weight, settings), expected)
    args = (x, gate, weight, grad, settings, weight is not None)
    return _of_gradients(grouped.BACKWARD, args, exact, [x, weight, gate], grad, None)


def _of_gradients(
    backward: Op,
    args: Sequence[Any],
    exact: Function,
    inputs: Sequence[Tensor | None],
    grad: Tensor,
    sum_grad: Tensor | None,
) -> Workload:
    def expected() -> list[Tensor]:
        x_grad, *others = gradients_in_float64(exact, inputs, [grad])
        grads = [x_grad if sum_grad is None else x_grad + sum_grad, *others]
        given = [each for each in inputs if each is not None]
        return [each.to(like) for each, like in zip(grads, given, strict=True)]

    return Workload.of(backward, args, expected, tolerance=max(torch.finfo(grad.dtype).eps, 1e-5))


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    widths = [32, 416, 40032] if "fp4" in form else [24, 431, 40008]
    return [workload(form, s, device, **options) for s in zip([302, 131, 4], widths, strict=True)]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    held = [1] if size <= 256 else [1, 2, 4, 8]
    shares = every_combination(
        row_threads=[256, 512, 1024], chunks_per_thread=held, resident_threads=[512, 1024]
    )
    hints = every_combination(evict_first_mib=[32, 64], row_ahead=[False, True])
    has_clusters = size > 8192 and torch.cuda.get_device_capability(device) >= (9, 0)
    if has_clusters and "fp" not in form:
        held_by = every_combination(
            row_threads=[256, 512],
            chunks_per_thread=[2, 4],
            cluster=[2, 4, 8],
            resident_threads=[512, 1024],
        )
        shares += held_by
    if form.endswith("fwd") and "fp" not in form:
        shares += _tiles(size, [1, 2, 4, 8] if has_clusters else [1])
    return [share | hint for share in shares for hint in hints]


def _tiles(width: int, clusters: Sequence[int]) -> list[dict[str, Value]]:
    """For each way to share a row, the smallest team that holds it."""
    tiles: list[dict[str, Value]] = []
    for cluster, chunks in itertools.product(clusters, [1, 2, 4, 8]):
        threads = max(1 << (-(-width // (8 * chunks * cluster)) - 1).bit_length(), 8)
        if threads > 1024 or (chunks * cluster > 1 and threads < 128):
            continue
        team: dict[str, Value] = {
            "cluster": cluster,
            "tile_threads": threads,
            "tile_chunks": chunks,
        }
        depths = [{"tile_rows": rows} for rows in (1, 2, 4) if rows == 1 or rows * chunks <= 4]
        stays = every_combination(tile_resident=[512], persistent=[False, True])
        leaves = every_combination(tile_resident=[1024, 1536] if chunks == 1 else [1024])
        tiles += [team | depth | each for depth in depths for each in stays + leaves]
    return tiles


def _inputs(normal: Function, rows: int, width: int) -> dict[str, Tensor]:
    return {"x": normal(rows, width), "weight": normal(width)}


def _with_residual(normal: Function, rows: int, width: int) -> dict[str, Tensor]:
    return _inputs(normal, rows, width) | {"residual": normal(rows, width)}


def _with_bias(normal: Function, rows: int, width: int) -> dict[str, Tensor]:
    """In FP32, which is all that QuACK takes."""
    vectors = {name: normal(width, dtype=torch.float32) for name in ("weight", "bias")}
    return {"x": normal(rows, width), **vectors}


def _with_gate(normal: Function, rows: int, width: int) -> dict[str, Tensor]:
    return _inputs(normal, rows, width) | {"gate": normal(rows, width)}


BENCHMARKS = [
    Benchmark(op.rms_norm, _inputs, _WIDTHS, [FORWARD, BACKWARD], peers=peers.RMS_NORM),
    Benchmark(
        layer_norm.layer_norm, _with_bias, _WIDTHS, [FORWARD, BACKWARD], peers=peers.LAYER_NORM
    ),
    Benchmark(op.rms_norm, _with_gate, [(8192, 4096)], [FORWARD, BACKWARD], {"group_size": 128}),
    Benchmark(op.rms_norm, _with_gate, [(8192, 4096)], [FORWARD, BACKWARD], {"gate_first": True}),
    Benchmark(op.add_rms_norm, _with_residual, _SHAPES, [FORWARD, BACKWARD]),
    Benchmark(layer_norm.add_layer_norm, _with_residual, _SHAPES, [FORWARD, BACKWARD]),
    Benchmark(op.rms_norm_quantize, _inputs, _SHAPES),
    Benchmark(op.add_rms_norm_quantize, _with_residual, _SHAPES),
]
