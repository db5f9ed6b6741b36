"""GroupNorm, with channels first or last. See docs/norms.md."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output, like
from cake_jit.ops.op import Op

# The finest split of a group, as planner.h has it. The positions are by whether channels are last.
_LEAST_PART_CHANNELS = 16
_LEAST_PART_POSITIONS = {False: 256, True: 32}


class Settings(NamedTuple):
    groups: int
    eps: float
    channels_last: bool  # x is then [samples, ..., channels]


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each group of channels of each sample, as `F.group_norm` does, with gradients.

    Args:
        x: BF16, FP16 or FP32 `[samples, channels, ...]`. If its channels are last in memory, so
            are the result's.
        groups: Divides the channels.
        weight: `[channels]`, in `x`'s dtype or float32; or None.
        bias: `[channels]`, in the weight's dtype if there is one; or None.
        eps: Is added to the variance.
    """
    if _has_channels_last(x):
        return NORM(x.movedim(1, -1), weight, bias, Settings(groups, eps, True))[0].movedim(-1, 1)
    return NORM(x, weight, bias, Settings(groups, eps, False))[0]


def _has_channels_last(x: object) -> bool:
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    return x.dim() > 2 and not x.is_contiguous() and x.stride(1) == 1


def _plan(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings) -> Launch:
    check.expect_rows("x", x, min_rank=2)
    groups, channels = settings.groups, _channels_of(x, settings)
    if isinstance(groups, bool) or not isinstance(groups, int):
        raise TypeError(f"groups must be an integer, got {type(groups).__name__}")
    if groups < 1 or channels % groups:
        raise ValueError(f"groups must be a divisor of the {channels} channels, got {groups}")
    if weight is not None:
        check.expect_like("weight", weight, x, [channels], torch.float32)
    if bias is not None and weight is not None:
        check.expect_like("bias", bias, weight, [channels])
    elif bias is not None:
        check.expect_like("bias", bias, x, [channels], torch.float32)
    eps = check.expect_number("eps", settings.eps, 0, 1e30)
    # Each group's mean, as the sum of two floats, and its inverse standard deviation.
    stats = Output("stats", (x.shape[0] if x.numel() else 0, groups, 3), torch.float32)
    return Launch(
        "group_norm.fwd",
        x.numel(),
        {"dtype": FLOATS[x.dtype]},
        (groups, settings.channels_last, eps),
        [like("out", x), stats],
        workspace=partial(_workspace, x, settings, has_vectors=False),
    )


def _plan_backward(
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    grad: Tensor,
    settings: Settings,
    needs_weight_grad: bool,
    needs_bias_grad: bool,
    fp32_bias: bool,
) -> Launch:
    weight_grad, bias_grad = like("weight_grad", weight) if needs_weight_grad else None, None
    if needs_bias_grad:
        dtype = torch.float32 if fp32_bias else x.dtype
        bias_grad = Output("bias_grad", [_channels_of(x, settings)], dtype)
    return Launch(
        "group_norm.bwd",
        x.numel(),
        {"dtype": FLOATS[x.dtype]},
        (settings.groups, settings.channels_last),
        [like("x_grad", x), weight_grad, bias_grad],
        workspace=partial(_workspace, x, settings, needs_weight_grad or needs_bias_grad),
    )


def _channels_of(x: Tensor, settings: Settings) -> int:
    return x.shape[-1 if settings.channels_last else 1]


def _workspace(x: Tensor, settings: Settings, has_vectors: bool) -> Output:
    """Four sums for each part of a group, and two for each part of a channel."""
    groups, channels = settings.groups, _channels_of(x, settings)
    positions = x.numel() // max(len(x) * channels, 1)
    rows = len(x) * math.ceil(positions / _LEAST_PART_POSITIONS[settings.channels_last])
    floats = 4 * groups * math.ceil(channels // groups / _LEAST_PART_CHANNELS)
    if has_vectors:
        floats += 2 * channels
    return Output("workspace", [rows * floats], torch.float32)


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    x, weight, bias, ctx.settings = args
    ctx.has_weight, ctx.has_bias = weight is not None, bias is not None
    ctx.fp32_bias = ctx.has_bias and bias.dtype == torch.float32
    ctx.mark_non_differentiable(results[1])
    ctx.save_for_backward(x, weight, results[1])


def _backward(ctx: Any, grad: Tensor, _: None) -> dict[str, Tensor]:
    needs = ctx.has_weight and ctx.needs_input_grad[1], ctx.has_bias and ctx.needs_input_grad[2]
    grads = BACKWARD(*ctx.saved_tensors, grad, ctx.settings, *needs, ctx.fp32_bias)
    return dict(zip(("x", "weight", "bias"), grads, strict=True))


NORM = Op("group_norm", _plan, save=_save, backward=_backward)
BACKWARD = Op("group_norm_backward", _plan_backward)
