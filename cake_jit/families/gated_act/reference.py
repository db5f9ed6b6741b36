"""The `gated_act` family. Where a kernel leaves padding rows unwritten, these have zeros."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit import formats
from cake_jit.activation import Activation, as_activation
from cake_jit.formats import AMAX_FLOOR, FORMATS
from cake_jit.numerics import quantization
from cake_jit.numerics.activations import Gated
from cake_jit.numerics.arithmetic import sum_pairwise
from cake_jit.quantized import Quantized

__all__ = [
    "act",
    "act_backward",
    "act_quantize",
    "act_quantize_backward",
    "gated_act",
    "gated_act_backward",
    "gated_act_quantize",
    "gated_act_quantize_backward",
    "quantize",
    "silu_and_mul_mxfp8_quantize",
    "silu_and_mul_mxfp8_quantize_backward",
]

_GATING = ("activation", "interleaved", "row_weights", "match_eager")
_EXPERTS = ("counts", "expert_ends", "expert_alignment")


def gated_act(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation | str = "silu",
    interleaved: bool = False,
    row_weights: Tensor | None = None,
    match_eager: bool = False,
    **experts: Any,
) -> Tensor:
    result = _gated(x, up, activation, interleaved, match_eager).result
    if row_weights is not None:
        result = _rounded(result, x, match_eager) * _column(row_weights, x)
    return result.where(live_rows(x, **experts), 0).to(x.dtype)


def gated_act_backward(
    x: Tensor,
    up: Tensor | None = None,
    *,
    grad_output: Tensor,
    activation: Activation | str = "silu",
    interleaved: bool = False,
    row_weights: Tensor | None = None,
    row_weights_grad: Tensor | None = None,
    match_eager: bool = False,
    **experts: Any,
) -> Tensor:
    """The gradients of gate and up as `[..., 2K]`: side by side, or interleaved."""
    gated, live = _gated(x, up, activation, interleaved, match_eager), live_rows(x, **experts)
    grad = grad_output.detach().float()
    if row_weights_grad is not None:
        terms = (_rounded(gated.result, x, match_eager) * grad).where(live, 0)
        row_weights_grad.copy_(sum_pairwise(terms).view(row_weights_grad.shape))
    if row_weights is not None:
        grad = _rounded(grad * _column(row_weights, x), x, match_eager)
    parts = gated.gradients(grad, match_eager and x.dtype != torch.float32)
    both = torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)
    return both.where(live, 0).to(x.dtype)


def quantize(
    x: Tensor,
    *,
    format: str = "mxfp8",
    scale_layout: str | None = None,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
    amax_floor: float = AMAX_FLOOR,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    **experts: Any,
) -> Quantized:
    layout, stacked = formats.layout_of(format, scale_layout), experts.get("counts") is not None
    live = live_rows(x, **experts)
    matrices = x.detach().where(live, 0)
    if not stacked:
        matrices, live = matrices.flatten(0, -2)[None], live.flatten(0, -2)[None]

    def side(values: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = quantization.quantize_rows(
            values, live, format, amax_floor, pow2_scales, scale
        )
        scales = quantization.lay_out(scales, format, layout)
        return (codes, scales) if stacked else (codes[0], scales[0])

    row_output = col_output = x.new_empty(0, dtype=FORMATS[format].codes)
    row_scales = col_scales = x.new_empty(0, dtype=formats.scale_dtype(format, layout))
    if rowwise:
        codes, row_scales = side(matrices, live)
        row_output = codes.view(*x.shape[:-1], codes.shape[-1])
    if colwise:
        codes, scales = side(
            *[pad(each.mT, (0, -live.shape[1] % pad_to)) for each in (matrices, live)]
        )
        col_output, col_scales = codes.mT, scales.flatten(-2) if layout == "swizzled" else scales
    return Quantized(row_output, col_output, row_scales, col_scales)


def gated_act_quantize(x: Tensor, up: Tensor | None = None, **keywords: Any) -> Quantized:
    gating = _take(keywords, _GATING)
    return quantize(gated_act(x, up, **gating), **keywords)


def gated_act_quantize_backward(x: Tensor, up: Tensor | None = None, **keywords: Any) -> Quantized:
    gating = _take(keywords, (*_GATING, "grad_output", "row_weights_grad"))
    return quantize(gated_act_backward(x, up, **gating), **keywords)


def act(x: Tensor, **keywords: Any) -> Tensor:
    return gated_act(x, torch.ones_like(x), **keywords)


def act_backward(x: Tensor, **keywords: Any) -> Tensor:
    return gated_act_backward(x, torch.ones_like(x), **keywords)[..., : x.shape[-1]].contiguous()


def act_quantize(x: Tensor, **keywords: Any) -> Quantized:
    return gated_act_quantize(x, torch.ones_like(x), **keywords)


def act_quantize_backward(x: Tensor, **keywords: Any) -> Quantized:
    gating = _take(keywords, (*_GATING, "grad_output", "row_weights_grad"))
    return quantize(act_backward(x, **gating), **keywords)


def silu_and_mul_mxfp8_quantize(
    gated_input: Tensor, *, rowwise: bool = True, colwise: bool = False, pad_to: int = 1
) -> Quantized:
    return gated_act_quantize(gated_input, rowwise=rowwise, colwise=colwise, pad_to=pad_to)


def silu_and_mul_mxfp8_quantize_backward(
    gated_input: Tensor,
    grad_output: Tensor,
    *,
    rowwise: bool = True,
    colwise: bool = False,
    pad_to: int = 1,
) -> Quantized:
    return gated_act_quantize_backward(
        gated_input, grad_output=grad_output, rowwise=rowwise, colwise=colwise, pad_to=pad_to
    )


def live_rows(
    x: Tensor,
    counts: Tensor | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
) -> Tensor:
    """Whether each row holds a token, as `[..., 1]`."""
    if counts is not None:
        return (torch.arange(x.shape[1], device=x.device) < counts[:, None])[..., None]
    if expert_ends is not None:
        rows, ends = torch.arange(len(x), device=x.device)[:, None], expert_ends.long()
        starts = -(-pad(ends, (1, 0))[:-1] // expert_alignment) * expert_alignment
        return ((starts <= rows) & (rows < ends)).any(1, keepdim=True)
    return x.new_ones((*x.shape[:-1], 1), dtype=torch.bool)


def _gated(
    x: Tensor, up: Tensor | None, activation: Activation | str, interleaved: bool, match_eager: bool
) -> Gated:
    values, k = x.detach().float(), x.shape[-1] // 2
    if up is not None:
        gate, up = values, up.detach().float()
    elif interleaved:
        gate, up = values[..., ::2], values[..., 1::2]
    else:
        gate, up = values[..., :k], values[..., k:]
    return Gated(gate, up, as_activation(activation), lambda step: _rounded(step, x, match_eager))


def _rounded(values: Tensor, like: Tensor, match_eager: bool) -> Tensor:
    return values.to(like.dtype).float() if match_eager else values


def _column(row_weights: Tensor, x: Tensor) -> Tensor:
    return row_weights.detach().float().reshape(*x.shape[:-1], 1)


def _take(keywords: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Removes `names`, and copies the keywords that both steps need."""
    taken = {name: keywords.pop(name) for name in names if name in keywords}
    return taken | {name: keywords[name] for name in _EXPERTS if name in keywords}
