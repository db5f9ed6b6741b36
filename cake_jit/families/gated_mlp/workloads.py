"""Workloads and candidates of the `gated_mlp` family. A shape is tokens x hidden x intermediate."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from cake_jit.activation import Activation, adjustments
from cake_jit.families.gated_act import reference
from cake_jit.families.gated_act.op import gated_act
from cake_jit.families.gated_mlp.op import gated_mlp
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BOTH, FORWARD, Benchmark, compiled, external
from cake_jit.ops.shapes import LAYERS, Draw
from cake_jit.ops.workload import Function, Shape, Workload, every_combination, normals, spell_shape

TOLERANCE = 2**-8  # a few of the results may round the other way
WIDTHS = [(896, 4864), (4096, 14336)]


def shapes(form: str, device: torch.device) -> list[Shape]:
    tokens = [1, 2, 8, 16, 32] if device.type == "cuda" else [1]
    return [(each, *widths) for widths in WIDTHS for each in tokens]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    return draw.by_tokens(LAYERS, 0, 32)


def checked(shape: Shape) -> Shape:
    if len(shape) != 3 or shape[1] % 8 or shape[2] % 8:
        must = "tokens x hidden x intermediate, with widths that are multiples of 8"
        raise ValueError(f"shape must be {must}, got {spell_shape(shape)}")
    return shape


def gating(options: Mapping[str, Value]) -> tuple[Activation, bool]:
    """An activation that has these options, and `match_eager`."""
    limit = 3 if options.get("adjusted") else None
    return Activation(str(options.get("activation", "silu")), limit=limit), bool(
        options.get("match_eager")
    )


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    tokens, hidden, width = checked(shape)
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    flops = 2 * tokens * hidden * width
    if form.endswith("down"):
        x, weight = normal(tokens, width), normal(hidden, width) * width**-0.5
        outputs = [x.new_empty(tokens, hidden)]
        return Workload(
            tokens,
            (x, weight, None),
            outputs,
            lambda: [_exact(x, weight)],
            TOLERANCE,
            lambda: linear(x, weight),
            flops=flops,
        )

    x, weights = normal(tokens, hidden), [normal(width, hidden) * hidden**-0.5 for _ in range(2)]
    by, match_eager = gating(options)

    def expected() -> list[Tensor]:
        gate, up = (_exact(x, weight) for weight in weights)
        return [reference.gated_act(gate, up, activation=by, match_eager=match_eager)]

    def general() -> Tensor:
        gate, up = (linear(x, weight) for weight in weights)
        return gated_act(gate, up, activation=by, match_eager=match_eager)

    inputs = (x, *weights, None, None, *adjustments(by), None, None)
    outputs = [x.new_empty(tokens, width)]
    return Workload(tokens, inputs, outputs, expected, TOLERANCE, general, flops=2 * flops)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [workload(form, shape, device, **options) for shape in [(1, 8, 8), (19, 328, 1064)]]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    """For each number of slices, the fewest token tiles that read the weights once."""
    found = []
    for slices in (1, 2, 4, 8):
        for tiles in [each for each in (1, 2, 4, 8) if size * slices <= 8 * each][:1]:
            found += every_combination(
                row_tiles=[1, 2],
                token_tiles=[tiles],
                slices=[slices],
                warps=[4, 8, 16],
                loads=[2, 4],
            )
    return found


def _exact(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x.double(), weight.double()).to(x.dtype)


def _inputs(normal: Function, tokens: int, hidden: int, width: int) -> dict[str, Tensor]:
    return {
        "x": normal(1, tokens, hidden),
        "gate_weight": normal(width, hidden) * hidden**-0.5,
        "up_weight": normal(width, hidden) * hidden**-0.5,
        "down_weight": normal(hidden, width) * width**-0.5,
    }


def _with_cublas(activate: Function) -> Function:
    return lambda x, gate, up, down: linear(activate(linear(x, gate), linear(x, up)), down)


_eager = _with_cublas(lambda gate, up: silu(gate) * up)
_PEERS = {
    "eager": _eager,
    "torch.compile": compiled(_eager, dynamic=True),
    "Liger": _with_cublas(external("liger_kernel.ops.swiglu:LigerSiLUMulFunction.apply")),
    "LigerMLP": external("liger_kernel.ops.mlp:LigerMLPFunction.apply"),
}
_SHAPES = [(tokens, *widths) for widths in WIDTHS for tokens in (1, 16, 128, 1024, 8192)]
_LONG = [(8192, *widths) for widths in WIDTHS]
_MLP = Benchmark(gated_mlp, _inputs, _SHAPES, [FORWARD, BOTH], flops=lambda m, h, i: 6 * m * h * i)
BENCHMARKS = [
    _MLP._replace(peers=_PEERS),
    _MLP._replace(shapes=_LONG, options={"precision": "fp8"}),
    _MLP._replace(shapes=_LONG, options={"recompute": True}, passes=[BOTH]),
]
