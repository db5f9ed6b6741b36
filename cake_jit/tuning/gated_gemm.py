"""Workloads and candidates of `gated_gemm`. A shape is tokens x hidden x intermediate."""

import torch
from torch import Tensor

from cake_jit import reference
from cake_jit.jit.family import Value
from cake_jit.ops.gated_act import call, eager
from cake_jit.tuning import gated_mlp
from cake_jit.tuning.workload import Shape, Workload, every_combination


def shapes(form: str, device: torch.device) -> list[Shape]:
    tokens = [256, 1024, 8192] if device.type == "cuda" else [16]
    return [(each, *widths) for widths in gated_mlp.WIDTHS for each in tokens]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    if form.endswith("fwd"):
        return gated_mlp.workload("gate_up", shape, device, **options)
    (tokens, hidden, width), normal = gated_mlp.checked(shape), gated_mlp.normals(device, options)
    by, match_eager = gated_mlp.gating(options)
    grad, weight = normal(tokens, hidden, 1), normal(hidden, width, hidden**-0.5)
    gate, up = normal(tokens, width, 1), normal(tokens, width, 1)

    def expected() -> list[Tensor]:
        of_result = (grad.double() @ weight.double()).to(grad.dtype)
        both = reference.gated_act_backward(
            gate, up, grad_output=of_result, activation=by, match_eager=match_eager
        )
        return [
            *both.tensor_split(2, 1),
            reference.gated_act(gate, up, activation=by, match_eager=match_eager),
        ]

    def general() -> object:
        settings = call.Settings("gated_act_recompute", by, match_eager=match_eager)
        return eager.recompute(settings, (gate, up, grad @ weight, None, None, None, None))

    inputs, outputs = (
        (grad, weight, gate, up, *call.adjustments(by)),
        [torch.empty_like(gate) for _ in range(3)],
    )
    return Workload(tokens, inputs, outputs, expected, gated_mlp.TOLERANCE, general)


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
