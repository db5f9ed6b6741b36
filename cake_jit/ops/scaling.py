"""Checks of the arguments that shape a quantizer's scales."""

import torch
from torch import Tensor

from cake_jit.formats import AMAX_FLOOR
from cake_jit.ops.arguments import expect_device, expect_number, expect_tensor, refuse_shape


def check_rule(format: str, layout: str, amax_floor: float, pow2_scales: bool) -> None:
    expect_number("amax_floor", amax_floor, 1e-30, 1e30)
    if format in ("mxfp8", "fp8_tensor") and amax_floor != AMAX_FLOOR:
        raise not_offered("amax_floor", format, "fp8_block, fp8_block_2d and fp8_row")
    if format == "fp8_tensor" and pow2_scales:
        raise not_offered("pow2_scales", format, "every other format")
    if layout == "packed" and not pow2_scales:
        raise ValueError("scale_layout='packed' holds only exponents; pass pow2_scales=True")


def check_given_scale(
    format: str, scale: Tensor | None, device: torch.device, experts: int | None = None
) -> None:
    if format != "fp8_tensor":
        if scale is not None:
            raise not_offered("scale", format, "fp8_tensor")
        return
    if scale is None:
        raise ValueError("format 'fp8_tensor' needs scale=, a float32 tensor on the device")
    expect_device("scale", expect_tensor("scale", scale, torch.float32), device)
    if scale.numel() != 1 and scale.numel() != experts:
        must = "one element" + ("" if experts is None else ", or one for each expert")
        raise refuse_shape("scale", scale, must)


def rule_arguments(layout: str | None, amax_floor: float, pow2_scales: bool) -> tuple[object, ...]:
    """As a binding takes them. None, for a default, is the quickest to pass."""
    return (
        layout,
        None if amax_floor == AMAX_FLOOR else float(amax_floor),
        bool(pow2_scales) or None,
    )


def not_offered(what: str, format: str, where: str) -> ValueError:
    return ValueError(f"{what} is not offered with format {format!r}, only with {where}")
