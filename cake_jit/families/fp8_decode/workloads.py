"""Workloads and candidates of the `fp8_decode` family. Its shapes are as `fp8_gemm`'s."""

import torch

from cake_jit.families.fp8_gemm import workloads as fp8_gemm
from cake_jit.jit.family import Value
from cake_jit.ops.workload import Shape, every_combination

workload, hard_cases = fp8_gemm.workload, fp8_gemm.hard_cases


def shapes(form: str, device: torch.device) -> list[Shape]:
    name = form.partition(".")[2]
    if device.type != "cuda":
        return [(1, *shape[1:]) for shape in fp8_gemm.shapes(form, device)]
    widths = fp8_gemm.WIDTHS[name][0]
    if "experts" in name:
        return [(1, *widths, experts) for experts in (8, 128)]
    return [(tokens, *widths) for tokens in (1, 2, 4, 8, 16)]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    """For each number of slices, the fewest token tiles that read the weights once."""
    found = []
    for slices in (1, 2, 4, 8):
        tiles = [each for each in (1, 2, 4, 8) if size * slices <= 8 * each][:1]
        found += every_combination(
            row_tiles=[1, 2], token_tiles=tiles, slices=[slices], warps=[2, 4, 8], loads=[2, 4]
        )
    return found
