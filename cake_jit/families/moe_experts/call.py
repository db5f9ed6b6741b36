"""What a call of `moe_experts` is made of, and the checks that name a bad argument."""

from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.activation import Activation, activation_options
from cake_jit.families.gated_act import plan as gated_act
from cake_jit.families.moe_route.op import MAX_EXPERTS
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import FLOATS, expect_device, expect_tensor, refuse_shape


class Stacks(NamedTuple):
    gate_up_weight: Tensor
    down_weight: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Settings(NamedTuple):
    activation: Activation
    gated: bool = True
    interleaved: bool = False
    match_eager: bool = False

    @property
    def has_halves(self) -> bool:
        return self.gated and not self.interleaved

    def gating(self) -> gated_act.Settings:
        """Those of the activation's ops."""
        return gated_act.Settings(self.activation, self.interleaved, self.match_eager)

    def options(self, dtype: torch.dtype) -> dict[str, Value]:
        """Of the forms that have the activation."""
        activation = activation_options(self.activation, self.match_eager, dtype.itemsize)
        return {**activation, "gated": self.gated, "interleaved": self.interleaved}


class Needs(NamedTuple):
    """Which gradients are wanted."""

    x: bool
    gate_up_weight: bool
    down_weight: bool
    gate_up_bias: bool
    down_bias: bool
    weights: bool

    def names(self) -> list[str]:
        return [name for name, is_needed in zip(self._fields, self, strict=True) if is_needed]


def is_transposed(stack: Tensor) -> bool:
    return stack.stride(2) != 1


def check(x: Tensor, stacks: Stacks, ids: Tensor, weights: Tensor, settings: Settings) -> None:
    """Of all but `x` and the kinds of the two weights, which depend on their precision."""
    _check_stacks(x, stacks, settings.gated)
    expect_device("ids", expect_tensor("ids", ids, torch.int32, torch.int64), x.device)
    expect_device("weights", expect_tensor("weights", weights, *FLOATS), x.device)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        leading = "".join(f"{each}, " for each in x.shape[:-1])
        raise refuse_shape("ids", ids, f"shape [{leading}top_k], to go with x")
    if weights.shape != ids.shape:
        raise refuse_shape("weights", weights, f"shape {list(ids.shape)}, as ids has")
    by = settings.activation
    if not settings.gated and (settings.interleaved or by.limit is not None or by.up_offset):
        raise ValueError("gated=False has no up, so it takes no interleaved, limit or up_offset")


def _check_stacks(x: Tensor, stacks: Stacks, gated: bool) -> None:
    for name, bias in ("gate_up_bias", stacks.gate_up_bias), ("down_bias", stacks.down_bias):
        if bias is not None:
            expect_device(name, expect_tensor(name, bias, x.dtype), x.device)
    down = stacks.down_weight
    if down.dim() != 3 or 0 in down.shape or down.shape[0] > MAX_EXPERTS:
        must = f"shape [experts, hidden, intermediate], with 1 to {MAX_EXPERTS} experts"
        raise refuse_shape("down_weight", down, must)
    (experts, _, width), hidden = down.shape, x.shape[-1]
    projected = 2 * width if gated else width
    shapes = [(projected, hidden), (hidden, width), (projected,), (hidden,)]
    for name, tensor, shape in zip(Stacks._fields, stacks, shapes, strict=True):
        if tensor is not None and tensor.shape != (experts, *shape):
            must = f"shape {[experts, *shape]}, to go with x and down_weight"
            raise refuse_shape(name, tensor, must)
