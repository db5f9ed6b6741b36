"""Workloads and candidates of the `rope` family. A shape is tokens x Q's heads x K's heads x D."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.families.rms_norm.reference import rms_norm
from cake_jit.families.rope import op, peers, reference
from cake_jit.families.rope.plan import NormSettings, Settings
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BACKWARD, FORWARD, Benchmark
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
from cake_jit.routing.table import current_table

_EPS, _BLOCK_SIZE = 1e-6, 16
_SHAPES: list[Shape] = [(8192, 16, 8, 128), (8192, 32, 8, 128)]  # Qwen3 0.6B and 8B
# Llama 3.2 1B, gpt-oss, Phi-3, Qwen2.5 7B, Llama 70B, Gemma 3 12B, Gemma 4's global layers.
_HEADS = [(32, 8, 64), (64, 8, 64), (32, 32, 96), (28, 4, 128), (64, 8, 128), (16, 8, 256)]
_HEADS += [(16, 2, 512)]


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type != "cuda":
        return [(1024, 16, 8, 128)]
    decode: list[Shape] = [(tokens, 32, 8, 128) for tokens in (1, 16, 256)]
    return decode + _SHAPES if form.endswith("cache_fwd") else _SHAPES


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    by_width = {(q + k) * width: (q, k, width) for q, k, width in _HEADS}
    found = [each for width in by_width for each in draw.by_width([width])[:2]]
    if not (draw.held_out or form.endswith("bwd")):
        found += draw.by_width(list(by_width), decode=True)
    return [(tokens, *by_width[width]) for tokens, width in found]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    return partly_rotated(form, shape, shape[-1] // 2, device, options)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """Whole heads, a part of each, and sizes that only the general kernel takes."""
    cases = [
        ((48, 5, 3, 128), 64),
        ((48, 3, 1, 96), 16),
        ((16, 2, 1, 512), 64),
        ((32, 3, 2, 301), 7),
    ]
    return [partly_rotated(form, shape, pairs, device, options) for shape, pairs in cases]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    return every_combination(
        tile_cols=[0, size] if size in (64, 128, 256) else [0],
        threads=[128, 256],
        cols_per_thread=[8, 16] if size <= 256 else [16],
        heads_per_thread=[1, 2, 4],
        evict_first_mib=[0, 32, 48],
        resident_threads=[512, 1024],
    )


def partly_rotated(
    form: str, shape: Shape, pairs: int, device: torch.device, options: dict[str, Value]
) -> Workload:
    tokens, q_heads, k_heads, width = expect_sizes(shape, "tokens x heads x heads x D")
    family = current_table().family_of(form)
    given: dict[str, Any] = {**family.forms[form], **family.options.complete(options)}
    dtype = dtype_named(given["dtype"])
    dtypes = {"same": dtype, "fp32": torch.float32}
    normal, interleaved = normals(device, dtype), given["interleaved"]
    heads = [normal(tokens, count, width) for count in (q_heads, k_heads)]
    columns = pairs * (2 if given["per_column"] else 1)
    angles = [normal(tokens, 1, columns, dtype=dtypes[given["angles"]]) for _ in range(2)]
    has_weights = given["norms"] and given["weight"] != "none"
    weights = [normal(width, dtype=dtypes[given["weight"]]) if has_weights else None for _ in heads]
    rounds = given["round_before_weight"] and not given["backward"]
    settings = NormSettings(interleaved, given["per_column"], False, _EPS, 0.0, rounds)
    call = _Call(heads, angles, weights, settings, given["norms"])

    if given["caches"]:
        return call.with_cache(normal(tokens, k_heads, width), given["cache"] == "fp8")
    if given["backward"]:
        return call.backward([normal(*each.shape) for each in heads])
    return call.forward()


class _Call(NamedTuple):
    heads: list[Tensor]
    angles: list[Tensor]
    weights: list[Tensor | None]
    settings: NormSettings
    norms: bool

    def forward(self) -> Workload:
        inputs = (*self.heads, *self.angles, None)
        if self.norms:
            return Workload.of(op.NORM_ROPE, (*inputs, *self.weights, self.settings), self._results)
        return Workload.of(op.ROPE, (*inputs, Settings(*self.settings[:2])), self._results)

    def backward(self, grads: list[Tensor]) -> Workload:
        leaves = [*self.heads, *self.weights]

        def expected() -> list[Tensor]:
            found = gradients_in_float64(self._exact, leaves, grads)
            given = [each for each in leaves if each is not None]
            return [each.to(like) for each, like in zip(found, given, strict=True)]

        tolerance = max(torch.finfo(grads[0].dtype).eps, 1e-5)
        if not self.norms:
            rotation = (*grads, *self.angles, None, Settings(*self.settings[:2]))
            return Workload.of(op.BACKWARD, rotation, expected, tolerance=tolerance)
        inputs = (*self.heads, *self.angles, None, *self.weights, *grads)
        args = (*inputs, self.settings, self.weights[0] is not None)
        return Workload.of(op.NORM_BACKWARD, args, expected, tolerance=tolerance)

    def with_cache(self, v: Tensor, fp8: bool) -> Workload:
        """The tokens fill the cache, so that every byte is written, from its last block back."""
        size = math.gcd(len(v), _BLOCK_SIZE)
        positions = torch.arange(len(v), device=v.device)
        slots = positions.view(-1, size).flip(0).flatten()

        def expected() -> list[Tensor]:
            q, k = self._results()
            caches = v.new_empty(
                2, len(v) // size, size, *v.shape[1:], dtype=torch.uint8 if fp8 else v.dtype
            )
            for values, cache in zip((k, v), caches, strict=True):
                reference.write_cache(values, cache, slots, None)
            return [q, k, *caches]

        inputs = (*self.heads, *[each[:, 0] for each in self.angles], positions, *self.weights, v)
        args = (
            *inputs,
            slots,
            None,
            None,
            self.settings,
            len(v) // size,
            size,
            "uint8" if fp8 else None,
            self.norms,
        )
        is_plain = self.settings == NormSettings() and self.norms and not fp8
        return Workload.of(op.CACHE, args, expected, peers={"vLLM": peers.vllm} if is_plain else {})

    def _columns(self) -> list[Tensor]:
        interleaved, per_column = self.settings[:2]
        return [a if per_column else reference.per_column(a, interleaved) for a in self.angles]

    def _results(self) -> list[Tensor]:
        heads, (cos, sin), rounds = self.heads, self._columns(), self.settings.round_before_weight
        if self.norms:
            pairs = zip(heads, self.weights, strict=True)
            heads = [rms_norm(x, weight, _EPS, round_before_weight=rounds) for x, weight in pairs]
        return [reference.rotate(x, cos, sin, self.settings.interleaved) for x in heads]

    def _exact(self, q: Tensor, k: Tensor, *weights: Tensor | None) -> list[Tensor]:
        (cos, sin), results = self._columns(), []
        for x, weight in zip((q, k), weights, strict=True):
            x = F.rms_norm(x, x.shape[-1:], weight, _EPS) if self.norms else x
            x, rest = x.tensor_split([cos.shape[-1]], -1)
            turned = x * cos + reference.partners(x, self.settings.interleaved) * sin
            results.append(torch.cat([turned, rest], -1))
        return results


def _heads(normal: Function, tokens: int, q: int, k: int, width: int) -> dict[str, Tensor]:
    heads = {"q": normal(tokens, q, width), "k": normal(tokens, k, width)}
    return heads | {name: normal(tokens, 1, width // 2) for name in ("cos", "sin")}


def _with_weights(normal: Function, *shape: int) -> dict[str, Tensor]:
    q, k, cos, sin = _heads(normal, *shape).values()
    weights = {name: normal(shape[-1]) for name in ("q_weight", "k_weight")}
    return {"q": q, "k": k, **weights, "cos": cos, "sin": sin}


_benchmark = partial(
    Benchmark, shapes=_SHAPES, passes=[FORWARD, BACKWARD], constants=["cos", "sin"]
)
BENCHMARKS = [
    _benchmark(op.rope, _heads, peers=peers.ROPE),
    _benchmark(op.norm_rope, _with_weights, peers=peers.NORM_ROPE),
]
