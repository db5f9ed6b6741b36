"""Workloads and candidates of the `moe_experts` family.

A form's shape is an expert's rows x hidden x intermediate x experts, and a benchmark's is
tokens x hidden x intermediate x experts x top_k.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cake_jit.activation import adjustments
from cake_jit.families.gated_act import reference
from cake_jit.families.gated_mlp.workloads import TOLERANCE, gating
from cake_jit.families.moe_experts import general, peers, steps
from cake_jit.families.moe_experts.call import Settings
from cake_jit.families.moe_experts.op import moe_experts
from cake_jit.families.moe_rows.workloads import order_of, uniform_ids
from cake_jit.formats import ceil_div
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

QWEN3, _MIXTRAL, _GPT_OSS = (2048, 768, 128), (4096, 14336, 8), (2880, 2880, 32)


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type != "cuda":
        return [(16, 256, 128, 8)]
    few = [(1, 2048, 768, 8), (1, *QWEN3), (16, *QWEN3)] if "grad" not in form else []
    return [*few, (512, *QWEN3), (1024, *_GPT_OSS)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    rows, hidden, width, experts = expect_sizes(shape, "rows x hidden x intermediate x experts")
    if hidden % 8 or width % 8 or 0 in shape:
        raise ValueError("shape must have no zero, and widths that are multiples of 8")
    top_k = min(experts, 8)
    ids = uniform_ids(
        normals(device, torch.float32), ceil_div(rows * experts, top_k), experts, top_k
    )
    return _Layer(ids, hidden, width, experts, options, has_bias=False).workload(form)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """The second has empty experts and last tiles of every height, and the third no bias."""
    counts = torch.tensor([0, 1, 64, 65, 0, 0, 130, 200, 257, 513, *[0] * 24, 3, 0])
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 3)
    cases = [
        (ids.new_zeros(1, 1), 8, 8, 1),
        (ids, 264, 136, len(counts)),
        (ids[:70] % 2, 392, 264, 2),
    ]
    return [
        _Layer(ids.to(device), hidden, width, experts, options, has_bias=experts != 2).workload(
            form
        )
        for ids, hidden, width, experts in cases
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    names = ["consumer_rows", "tile_cols", "ping_pong", "stages"]
    tiles = [(128, 128, True, 7), (128, 192, True, 5), (64, 256, False, 4), (128, 192, False, 4)]
    tiles += [(64, 128, True, 9), (64, 256, True, 5)]
    found: list[dict[str, Value]] = [
        dict(zip(names, tile, strict=True), cluster=cluster) for tile in tiles for cluster in (1, 2)
    ]
    if size <= 16:
        found += every_combination(
            streams=[True], row_tiles=[1, 2, 4], slices=[1, 2, 4], warps=[2, 4, 8], loads=[2, 4]
        )
    return found


class _Layer:
    """Draws the tensors of each form. Every slot has an expert, so that every row is written."""

    def __init__(
        self,
        ids: Tensor,
        hidden: int,
        width: int,
        experts: int,
        options: Mapping[str, Value],
        has_bias: bool,
    ) -> None:
        self.normal = normals(ids.device, dtype_named(options.get("dtype", "bf16")))
        by, match_eager = gating(options)
        gated, interleaved = bool(options.get("gated", True)), bool(options.get("interleaved"))
        self.settings = Settings(by, gated, interleaved, match_eager)
        self.is_transposed, self.has_bias = bool(options.get("transposed")), has_bias
        self.order, self.rows, self.experts = order_of(ids, experts), ids.numel(), experts
        self.hidden, self.width, self.projected = hidden, width, width * (1 + gated)
        self.x = self.normal(len(ids), hidden)

    def workload(self, form: str) -> Workload:
        name = form.removeprefix("moe_experts.")
        make = self._weight_grad if name.endswith("weight_grad") else getattr(self, f"_{name}")
        inputs, outputs, expected, fallback = make(name)
        is_first = name in ("gate_up", "x_grad", "gate_up_weight_grad")
        flops = 2 * self.rows * self.hidden * (self.projected if is_first else self.width)
        size = ceil_div(self.rows, self.experts)
        return Workload(
            size, inputs, outputs, expected, TOLERANCE, fallback, flops=flops, rows=self.rows
        )

    def _gate_up(self, _: str) -> tuple[Any, ...]:
        (weight, bias), order = self._linear(self.projected, self.hidden), self.order

        def expected() -> list[Tensor]:
            projected = self._products(self._gathered(), weight.mT, bias)
            return [projected, self._with_gate(reference.gated_act, reference.act, projected)]

        inputs = (self.x, weight, bias, *order[:2], *adjustments(self.settings.activation))
        outputs = [self._rows(self.projected), self._rows(self.width)]
        return (
            inputs,
            outputs,
            expected,
            lambda: general.gate_up(self.x, weight, bias, order, self.settings),
        )

    def _down(self, _: str) -> tuple[Any, ...]:
        x, (weight, bias) = self._rows(self.width), self._linear(self.hidden, self.width)
        return (
            (x, weight, bias, self.order.bounds),
            [self._rows(self.hidden)],
            lambda: [self._products(x, weight.mT, bias)],
            lambda: general.down(x, weight, bias, self.order),
        )

    def _gates_grad(self, _: str) -> tuple[Any, ...]:
        weight, projected = self._linear(self.hidden, self.width)[0], self._rows(self.projected)
        order, weights = self.order, self.normal(*self.order.rows.shape, dtype=torch.float32)
        row_weights = weights.flatten()[order.slots, None]

        def expected() -> list[Tensor]:
            grad, wide = self._products(self._gathered(), weight, None).float(), projected.float()
            hidden = self._with_gate(reference.gated_act, reference.act, wide)
            parts = [each.sum(1) for each in (hidden * grad).split(steps.WEIGHT_GRAD_COLS, 1)]
            backward = reference.gated_act_backward, reference.act_backward
            projected_grad = self._with_gate(*backward, wide, grad_output=grad * row_weights)
            return [
                torch.stack(parts, 1)[order.rows.flatten()],
                projected_grad,
                hidden * row_weights,
            ]

        by = adjustments(self.settings.activation)
        parts = weights.new_empty(self.rows, ceil_div(self.width, steps.WEIGHT_GRAD_COLS))
        return (
            (self.x, weight, projected, weights.flatten(), *order[:2], *by),
            [parts, self._rows(self.projected), self._rows(self.width)],
            expected,
            lambda: general.gates_grad(
                self.x, weight, projected, weights, order, self.settings, True
            ),
        )

    def _x_grad(self, _: str) -> tuple[Any, ...]:
        grad, weight = self._rows(self.projected), self._linear(self.projected, self.hidden)[0]
        return (
            (grad, weight, self.order.bounds),
            [self._rows(self.hidden)],
            lambda: [self._products(grad, weight, None)],
            lambda: general.x_grad(grad, weight, self.order),
        )

    def _weight_grad(self, name: str) -> tuple[Any, ...]:
        is_down = name == "down_weight_grad"
        by_expert = self._rows(self.width if is_down else self.projected)
        sizes = self.hidden, by_expert.shape[1]
        out = self._linear(*(sizes if is_down else sizes[::-1]))[0]

        def expected() -> list[Tensor]:
            pairs = zip(self._split(self._gathered()), self._split(by_expert), strict=True)
            stack = torch.stack([(a.double().T @ b.double()).to(a) for a, b in pairs])
            return [stack if is_down else stack.mT]

        return (
            (self.x, by_expert, *self.order[:2]),
            [out],
            expected,
            lambda: general.weight_grad(name, self.x, by_expert, self.order, out),
        )

    def _gathered(self) -> Tensor:
        return self.x[self.order.slots // self.order.rows.shape[1]]

    def _rows(self, width: int) -> Tensor:
        return self.normal(self.rows, width)

    def _linear(self, out: int, depth: int) -> tuple[Tensor, Tensor | None]:
        stack = self.normal(self.experts, out, depth).mul_(depth**-0.5)
        stack = stack.view(self.experts, depth, out).mT if self.is_transposed else stack
        return stack, self.normal(self.experts, out) if self.has_bias else None

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.tensor_split(self.order.ends[:-1].tolist())

    def _products(self, x: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        products = [
            (rows.double() @ stack[e].double() + (0 if bias is None else bias[e])).to(x)
            for e, rows in enumerate(self._split(x))
        ]
        return torch.cat(products)

    def _with_gate(
        self, gated: Callable[..., Tensor], ungated: Callable[..., Tensor], x: Tensor, **more: Any
    ) -> Tensor:
        by, has_gate, interleaved, match_eager = self.settings
        more |= {"activation": by, "match_eager": match_eager}
        return gated(x, interleaved=interleaved, **more) if has_gate else ungated(x, **more)


def _inputs(
    normal: Function, tokens: int, hidden: int, width: int, experts: int, top_k: int
) -> dict[str, Tensor]:
    scores, ids = normal(tokens, experts, dtype=torch.float32).topk(top_k)
    return {
        "x": normal(tokens, hidden),
        "gate_up_weight": normal(experts, 2 * width, hidden).mul_(hidden**-0.5),
        "down_weight": normal(experts, hidden, width).mul_(width**-0.5),
        "ids": ids.int(),
        "weights": scores.softmax(-1),
    }


def _skewed(normal: Function, *shape: int) -> dict[str, Tensor]:
    """Each expert has a liking of its own, so that the busiest has several times its share."""
    tokens, _, _, experts, top_k = shape
    logits = normal(tokens, experts).float() + normal(experts)
    return _inputs(normal, *shape) | {"ids": logits.topk(top_k).indices.int()}


def _unread(gate_up_weight: Tensor, down_weight: Tensor, ids: Tensor, **_: Tensor) -> int:
    unchosen = len(down_weight) - len(ids.unique())
    return unchosen * (gate_up_weight[0].nbytes + down_weight[0].nbytes)


LAYER = Benchmark(
    moe_experts,
    _inputs,
    [(8192, *QWEN3, 8), (8192, *_MIXTRAL, 2), (8192, *_GPT_OSS, 4)],
    [FORWARD, BOTH],
    peers=peers.TRAINING,
    flops=lambda tokens, hidden, width, experts, top_k: 6 * tokens * top_k * hidden * width,
    unread=_unread,
)
_FEW: list[Shape] = [(tokens, *QWEN3, 8) for tokens in (1, 16, 256)]
_FEW += [(tokens, *each) for each in ((*_MIXTRAL, 2), (*_GPT_OSS, 4)) for tokens in (1, 256)]
BENCHMARKS = [
    LAYER._replace(shapes=[*_FEW, *LAYER.shapes], passes=[FORWARD], peers=peers.ALL),
    LAYER._replace(passes=[BOTH]),
    LAYER._replace(inputs=_skewed, shapes=LAYER.shapes[:1], case="skewed"),
]
