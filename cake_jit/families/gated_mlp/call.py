"""What a call of `gated_mlp` is made of, and the checks that name a bad argument."""

from typing import Any, NamedTuple

from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.errors import unknown
from cake_jit.families.gated_act import plan as gated_act
from cake_jit.ops.arguments import expect_device, expect_rows, expect_tensor, refuse_shape

PRECISIONS = ("native", "fp8")


class Weights(NamedTuple):
    """If `up_weight` is None, the gate's weight and bias hold up's below their own."""

    gate_weight: Tensor
    up_weight: Tensor | None
    down_weight: Tensor
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None


class Settings(NamedTuple):
    activation: Activation
    match_eager: bool
    precision: str
    recompute: bool

    def gating(self, **quantizing: Any) -> gated_act.Settings:
        """Those of the activation's ops."""
        return gated_act.Settings(self.activation, match_eager=self.match_eager, **quantizing)


class Needs(NamedTuple):
    """Which gradients are wanted."""

    x: bool
    gate_weight: bool
    up_weight: bool
    down_weight: bool
    gate_bias: bool
    up_bias: bool
    down_bias: bool

    def names(self) -> list[str]:
        return [name for name, is_needed in zip(self._fields, self, strict=True) if is_needed]

    @property
    def projections(self) -> bool:
        """Whether any needs the gradients of gate and up."""
        return self.x or self.gate_weight or self.up_weight or self.gate_bias or self.up_bias


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(unknown("precision", precision, PRECISIONS, list_all=True))


def check(x: Tensor, weights: Weights) -> None:
    expect_rows("x", x)
    for name, tensor in zip(Weights._fields, weights, strict=True):
        if tensor is not None or name in ("gate_weight", "down_weight"):
            expect_device(name, expect_tensor(name, tensor, x.dtype), x.device)
    check_shapes(x, weights)


def check_shapes(x: Tensor, weights: Weights) -> None:
    if weights.down_weight.dim() != 2:
        raise refuse_shape("down_weight", weights.down_weight, "shape [out, intermediate]")
    if weights.up_weight is None and weights.up_bias is not None:
        raise ValueError("up_bias must be None when up_weight is; merge it into gate_bias")

    (out, width), hidden = weights.down_weight.shape, x.shape[-1]
    gates = 2 * width if weights.up_weight is None else width
    shapes = [(gates, hidden), (width, hidden), (out, width), (gates,), (width,), (out,)]
    for name, tensor, shape in zip(Weights._fields, weights, shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise refuse_shape(name, tensor, f"shape {list(shape)}, to go with x and down_weight")
