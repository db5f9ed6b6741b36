"""Runs a gated MLP's linear layers: as one op if they are plain, or else each in turn."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cake_jit.families.gated_mlp.op import gated_mlp
from cake_jit.families.gated_mlp.recipes import BLOCKS, recipe_for
from cake_jit.nn import sharding
from cake_jit.nn.base import Expected
from cake_jit.nn.fallbacks import Reporter
from cake_jit.nn.fp8 import forms
from cake_jit.nn.gating import Gating, why_no_gated_act
from cake_jit.nn.options import Options
from cake_jit.nn.plain import parameter, why_called, why_not_plain, why_watched
from cake_jit.routing.usage import Use


@dataclass(frozen=True)
class Anatomy:
    """down(gating(gate(x), up(x))) * `scale`, by the layers' names. `gate` may make both.

    The order of gate and up matters to adapters that have dropout.
    """

    gate: str
    up: str | None
    down: str
    gating: Gating
    scale: float = 1.0
    up_first: bool = False

    def layers(self, module: nn.Module) -> tuple[Any, Any, Any]:
        children = module._modules
        up = None if self.up is None else children[self.up]
        return children[self.gate], up, children[self.down]


def why_unfused(module: nn.Module, anatomy: Anatomy, x: Tensor | None) -> str | None:
    """Why the layers have to be called. With no `x`, as far as can be seen before a call."""
    if anatomy.gating.interleaved:
        return "its gate and up are interleaved"
    for name in (anatomy.gate, anatomy.up, anatomy.down):
        layer = None if name is None else module._modules[name]
        if layer is not None and (cause := why_called(layer, str(name), ahead=x is None)):
            return cause
    if x is None:
        return None
    if sharding.is_under_zero3(module) and not sharding.is_leaf(module):
        return "it is no longer a leaf module of ZeRO-3"
    return why_watched() or why_not_plain(x)


def unfused_without(options: Options) -> str:
    dropped = " or ".join(options.fused_mlp_settings())
    return f"its layers are called, without {dropped}" if dropped else "its layers are called"


def uses_of(module: nn.Module, anatomy: Anatomy, options: Options, plan: Expected) -> list[Use]:
    gating, dtype = anatomy.gating, plan.dtypes[-1]
    if why_unfused(module, anatomy, None):
        return gating.uses(dtype, plan.backward)
    gated = gating.options(dtype)
    plain = {"dtype": gated["dtype"]}
    if options.precision != "fp8":
        return [Use("gated_mlp.gate_up", gated), Use("gated_mlp.down", plain)]
    recipe = BLOCKS if plan.device.type == "meta" else recipe_for(plan.device)
    sides = ("row", "col", "both") if plan.backward else ("row",)
    stages = {"quantize": plain, "fwd": gated} | ({"bwd": gated} if plan.backward else {})
    return [
        *(
            Use(f"gated_act.{recipe.format}_{stage}_{side}", stages[stage])
            for stage in stages
            for side in sides
        ),
        *(Use(f"gated_act.{recipe.weight_format}_quantize_{side}", plain) for side in sides[:2]),
        *(forms.of_mlp(gating, dtype) if recipe is BLOCKS else ()),
        *gating.uses(dtype, plan.backward)[1:],  # for the gradients of biases
    ]


def run_fused(module: nn.Module, anatomy: Anatomy, options: Options, x: Tensor) -> Tensor:
    gate, up, down = anatomy.layers(module)
    return gated_mlp(
        x,
        parameter(gate, "weight"),
        None if up is None else parameter(up, "weight"),
        parameter(down, "weight"),
        gate_bias=parameter(gate, "bias"),
        up_bias=None if up is None else parameter(up, "bias"),
        down_bias=parameter(down, "bias"),
        activation=anatomy.gating.activation,
        match_eager=anatomy.gating.match_eager,
        precision=options.precision,
        recompute=options.recompute,
    )


def run_each(module: nn.Module, anatomy: Anatomy, x: Tensor, reporter: Reporter) -> Tensor:
    gate_layer, up_layer, down_layer = anatomy.layers(module)
    if up_layer is None:
        gate, up = gate_layer(x), None
    elif anatomy.up_first:
        up, gate = up_layer(x), gate_layer(x)
    else:
        gate, up = gate_layer(x), up_layer(x)
    cause = why_no_gated_act(gate, up)
    if cause is not None and not gate.is_meta:
        reporter.fall_back(cause, "its activation runs in PyTorch")
    gating = anatomy.gating if cause is None else anatomy.gating.in_pytorch
    result: Tensor = down_layer(gating(gate, up))
    return result
