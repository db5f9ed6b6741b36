"""Workloads and candidates of `gated_gemm`. A shape is tokens x hidden x intermediate."""

import torch
from torch import Tensor

from cake_jit.activation import adjustments
from cake_jit.families.gated_act import reference
from cake_jit.families.gated_act.op import RECOMPUTE
from cake_jit.families.gated_act.plan import Settings
from cake_jit.families.gated_mlp import workloads as gated_mlp
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.shapes import LAYERS, Draw
from cake_jit.ops.workload import Shape, Workload, every_combination, normals


def shapes(form: str, device: torch.device) -> list[Shape]:
    tokens = [256, 1024, 8192] if device.type == "cuda" else [16]
    return [(each, *widths) for widths in gated_mlp.WIDTHS for each in tokens]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    return draw.by_tokens(LAYERS, 128, 8192)


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    if form.endswith("fwd"):
        return gated_mlp.workload("gate_up", shape, device, **options)
    tokens, hidden, width = gated_mlp.checked(shape)
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    by, match_eager = gated_mlp.gating(options)
    grad, weight = normal(tokens, hidden), normal(hidden, width) * hidden**-0.5
    gate, up = normal(tokens, width), normal(tokens, width)

    def expected() -> list[Tensor]:
        act_grad = (grad.double() @ weight.double()).to(grad.dtype)
        act = reference.gated_act(gate, up, activation=by, match_eager=match_eager)
        both = reference.gated_act_backward(
            gate, up, grad_output=act_grad, activation=by, match_eager=match_eager
        )
        return [*both.tensor_split(2, 1), act]

    def general() -> object:
        settings = Settings(by, match_eager=match_eager)
        return RECOMPUTE(gate, up, grad @ weight, None, None, None, None, settings)

    inputs = (grad, weight, gate, up, *adjustments(by))
    outputs = [torch.empty_like(gate) for _ in range(3)]
    flops = 2 * tokens * hidden * width
    return Workload(tokens, inputs, outputs, expected, gated_mlp.TOLERANCE, general, flops=flops)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [workload(form, shape, device, **options) for shape in [(1, 8, 8), (1300, 328, 4104)]]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    names = ["consumer_tokens", "tile_cols", "take_turns", "stages"]
    tiles = [
        (128, 128, True, 7),
        (128, 128, True, 5),
        (128, 192, True, 5),
        (64, 256, True, 5),
        (64, 256, False, 4),
        (64, 128, True, 7),
    ]
    orders = every_combination(cluster=[1, 2], band=[4, 8, 16])
    return [dict(zip(names, tile, strict=True)) | order for tile in tiles for order in orders]
