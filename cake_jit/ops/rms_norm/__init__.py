"""RMSNorm, alone or after a residual's addition, and quantized or not."""

from typing import Any

from torch import Tensor

from cake_jit.formats import AMAX_FLOOR
from cake_jit.ops.arguments import any_requires_grad, expect_flags
from cake_jit.ops.derivatives import refuse_tangents
from cake_jit.ops.library import is_direct
from cake_jit.ops.outputs import Buffers
from cake_jit.ops.rms_norm import eager, registered
from cake_jit.ops.rms_norm.autograd import RmsNorm
from cake_jit.ops.rms_norm.call import Inputs, Settings
from cake_jit.quantized import Quantized
from cake_jit.scalars import as_number


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), with gradients.

    Args:
        x: BF16, FP16 or FP32 `[..., width]`.
        weight: `[width]`, in `x`'s dtype or float32; or None.
        eps: Is added to the mean of the squares.
        weight_offset: 1 in Gemma.
        round_before_weight: Also round to `x`'s dtype before the weight, as Llama does.
        out: A buffer for the result, which then has no gradient. It may be `x`.
    """
    eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    settings = Settings(eps, weight_offset, round_before_weight)
    result: Tensor = _normalize(settings, (x, None, weight, None), out, None)[0]
    return result


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    round_sum: bool = True,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and that sum, with gradients.

    `round_sum=False` normalizes the FP32 sum, as vLLM does, and not the rounded one that is
    returned. `inplace=True` leaves the result in `x` and the sum in `residual`, with no gradient.
    """
    expect_flags(inplace=inplace)
    eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    settings = Settings(eps, weight_offset, round_before_weight, round_sum)
    inputs = (x, _given("residual", residual), weight, None)
    return _normalize(settings, inputs, *((x, residual) if inplace else (None, None)))


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """`quantize(rms_norm(...))`, byte for byte, in one pass. It is rowwise, and has no gradient."""
    scaling = (
        _given("format", format),
        scale_layout,
        as_number("amax_floor", amax_floor),
        pow2_scales,
    )
    eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    settings = Settings(eps, weight_offset, round_before_weight, True, *scaling)
    result: Quantized = _quantize(settings, (x, None, weight, scale), out, None)[0]
    return result


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    round_sum: bool = True,
    inplace: bool = False,
    out: Buffers | None = None,
) -> tuple[Quantized, Tensor]:
    """`add_rms_norm` with its result quantized. `inplace=True` leaves the sum in `residual`.

    Neither has a gradient.
    """
    expect_flags(inplace=inplace)
    scaling = (
        _given("format", format),
        scale_layout,
        as_number("amax_floor", amax_floor),
        pow2_scales,
    )
    eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    settings = Settings(eps, weight_offset, round_before_weight, round_sum, *scaling)
    inputs = (x, _given("residual", residual), weight, scale)
    return _quantize(settings, inputs, out, residual if inplace else None)


def _normalize(
    settings: Settings, inputs: Inputs, out: Tensor | None, sum_out: Tensor | None
) -> tuple[Any, Any]:
    refuse_tangents("rms_norm", *inputs)
    direct = is_direct((*inputs, out))
    if any_requires_grad(*inputs, out):
        if out is not None:
            what = "out" if sum_out is None else "inplace=True"
            raise ValueError(
                f"{what} cannot be used when a tensor requires grad; use torch.no_grad()"
            )
        if direct:
            results: tuple[Any, Any] = RmsNorm.apply(*inputs[:3], settings)  # type: ignore[no-untyped-call]
            return results
    return (eager.forward if direct else registered.forward)(settings, inputs, out, sum_out)


def _quantize(
    settings: Settings, inputs: Inputs, out: Buffers | None, sum_out: Tensor | None
) -> tuple[Any, Any]:
    if any_requires_grad(sum_out):
        raise ValueError(
            "inplace=True cannot be used when residual requires grad; use torch.no_grad()"
        )
    direct = is_direct((*inputs, *(out if isinstance(out, tuple | list) else ())))
    return (eager.forward if direct else registered.forward)(settings, inputs, out, sum_out)


def _given(name: str, value: Any) -> Any:
    """Further in, None would stand for no residual or no format."""
    if value is None:
        raise TypeError(f"{name} must not be None")
    return value
