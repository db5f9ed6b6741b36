"""How each architecture multiplies FP8 matrices."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.errors import ToolchainError
from cake_jit.families.gated_act.dequantize import dequantize
from cake_jit.families.gated_mlp.call import check_precision
from cake_jit.jit import arch as archs
from cake_jit.quantized import Quantized
from cake_jit.routing.devices import target_of


class Factor(NamedTuple):
    """Row-major codes whose blocks run along the dimension that a GEMM sums over."""

    codes: Tensor
    scales: Tensor
    format: str

    @classmethod
    def rows_of(cls, q: Quantized, format: str) -> "Factor":
        return cls(q.row_output, q.row_scales, format)

    @classmethod
    def columns_of(cls, q: Quantized, format: str) -> "Factor":
        return cls(q.col_output.t(), q.col_scales, format)


class Recipe(NamedTuple):
    format: str  # of activations and gradients
    weight_format: str
    gemm: Callable[[Factor, Factor, torch.dtype], Tensor]  # a times b's transpose
    row_multiple: int = 1  # of a's rows


def block_gemm(a: Factor, b: Factor, dtype: torch.dtype) -> Tensor:
    kind, kind_b, scales_b = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise1x128, b.scales
    if b.format == "fp8_block_2d":  # cuBLAS reads these scales four at a time
        kind_b, padding = F.ScalingType.BlockWise128x128, -b.scales.shape[1] % 4
        scales_b = (F.pad(b.scales, (0, padding)) if padding else b.scales).t()
    return F.scaled_mm(a.codes, b.codes.t(), a.scales, kind, scales_b, kind_b, output_dtype=dtype)


def mx_gemm(a: Factor, b: Factor, dtype: torch.dtype) -> Tensor:
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(
        a.codes, b.codes.t(), a.scales, kind, b.scales, kind, swizzle, swizzle, output_dtype=dtype
    )


def dequantized_gemm(a: Factor, b: Factor, dtype: torch.dtype) -> Tensor:
    left, right = (dequantize(each.codes, each.scales, format=each.format) for each in (a, b))
    return (left @ right.t()).to(dtype)


BLOCKS = Recipe("fp8_block", "fp8_block_2d", block_gemm, row_multiple=4)
MXFP8 = Recipe("mxfp8", "mxfp8", mx_gemm)


def recipe_for(device: torch.device) -> Recipe:
    """Raises `ValueError` or `CakeJitError` where the device, or this torch, has no FP8 GEMM."""
    return recipe_for_arch(target_of(device).arch)


def recipe_for_arch(arch: str) -> Recipe:
    """The CPU has no FP8 GEMM. It takes Hopper's roundings, to try them, and gains no speed."""
    if arch == archs.CPU:
        return BLOCKS._replace(gemm=dequantized_gemm)
    capability = archs.capability(arch)
    if capability < 90:
        raise ValueError(f"precision='fp8' needs Hopper or later, got {arch}; use 'native'")
    # torch compiles a scaling mode in only if the cuBLAS that it is built with has it.
    recipe, first = (BLOCKS, (12, 9)) if capability < 100 else (MXFP8, (12, 8))
    if tuple(map(int, (torch.version.cuda or "0").split("."))) < first:
        raise ToolchainError(
            f"precision='fp8' on {arch} needs cuBLAS {first[0]}.{first[1]} or later, and torch "
            f"{torch.__version__} is built with CUDA {torch.version.cuda}; install a cu129 or "
            "cu130 build of torch, or use 'native'"
        )
    return recipe


def check_precision_on(device: torch.device, precision: str) -> None:
    """For `is_supported`."""
    check_precision(precision)
    if precision == "fp8":
        recipe_for(device)
