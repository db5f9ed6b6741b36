"""Workloads and candidates of the `fp8_gemm` family.

A form's shape is tokens x in x out or, for experts, an expert's rows x in x out x experts.
"""

import torch

from cake_jit.families.fp8_gemm.benchmarks import BENCHMARKS as BENCHMARKS
from cake_jit.families.fp8_gemm.problems import Problem
from cake_jit.families.moe_rows.workloads import uniform_ids
from cake_jit.formats import ceil_div
from cake_jit.jit.family import Value
from cake_jit.ops.workload import Shape, Workload, every_combination, expect_sizes, normals

# Of Llama 3 8B, and of Qwen3 30B-A3B's experts.
WIDTHS = {
    "linear": [(14336, 4096), (4096, 28672)],
    "gate_up": [(4096, 14336)],
    "experts_linear": [(768, 2048)],
    "experts_gate_up": [(2048, 768)],
    "experts_gates_grad": [(2048, 768)],
}


def shapes(form: str, device: torch.device) -> list[Shape]:
    name = form.partition(".")[2]
    if device.type != "cuda":
        return [(16, 256, 128, 8) if "experts" in name else (16, 256, 128)]
    if "experts" in name:
        return [(rows, *widths, 128) for widths in WIDTHS[name] for rows in (16, 512)]
    return [(tokens, *widths) for widths in WIDTHS[name] for tokens in (64, 256, 1024, 8192)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    names = "rows x in x out x experts" if "experts" in form else "tokens x in x out"
    rows, depth, width, *stack = expect_sizes(shape, names)
    if depth % 16 or width % 16 or 0 in shape:
        raise ValueError("shape must have no zero, and widths that are multiples of 16")
    if not stack:
        return Problem(form, rows, depth, width, device, options).workload()
    experts, top_k = stack[0], min(stack[0], 8)
    tokens = ceil_div(rows * experts, top_k)
    ids = uniform_ids(normals(device, torch.float32), tokens, experts, top_k)
    return Problem(form, tokens, depth, width, device, options, ids=ids, experts=experts).workload()


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """Partial blocks on every side. Experts are also empty, and have last tiles of every height."""
    least = 8 if form.endswith("linear") else 16
    if "experts" not in form:
        cases = [(1, 16, least, True), (19, 1040, 384 + least, True), (300, 1664, 640, False)]
        problems = [
            Problem(form, tokens, depth, width, device, options, exact=True, has_bias=has_bias)
            for tokens, depth, width, has_bias in cases
        ]
        return [each.workload() for each in problems]

    counts = torch.tensor([0, 1, 64, 65, 0, 0, 130, 200, 257, 513, *[0] * 24, 3, 0])
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 3)
    layers = [
        (ids.new_zeros(1, 1), 16, least, 1),
        (ids, 272, 128 + least, len(counts)),
        (ids[:70] % 2, 1664, 384, 2),
    ]
    return [
        Problem(
            form,
            len(ids),
            depth,
            width,
            device,
            options,
            ids=ids.to(device),
            experts=experts,
            exact=True,
            has_bias=experts != 2,
        ).workload()
        for ids, depth, width, experts in layers
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    names = ["consumer_rows", "tile_cols", "ping_pong", "stages"]
    tiles = [(64, 256, False, 4), (128, 128, False, 4), (128, 128, True, 6), (64, 256, True, 5)]
    if size <= 1024:
        tiles += [(64, 128, False, 6), (64, 128, True, 9), (64, 64, True, 12), (64, 32, True, 12)]
    others = every_combination(cluster=[1, 2], store_boxes=[0, 2], unroll=[1, 4])
    if size <= 128:
        others = every_combination(evict_first=[False, True])
    return [dict(zip(names, tile, strict=True)) | other for tile in tiles for other in others]
