"""Recognizes a gated MLP of linear layers, whatever it and they are called."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx, nn

from cake_jit.nn.fit import fit_merged, fit_pair, scalar_factor
from cake_jit.nn.gating import Gating
from cake_jit.nn.install import Plan, TensorForward, is_replaced
from cake_jit.nn.layers import can_fuse, run_layers
from cake_jit.nn.modules import GatedMLP
from cake_jit.nn.options import Options
from cake_jit.nn.plain import Bypassed, is_linear, suits_kernels
from cake_jit.nn.probe import Refusal, expect_one_argument, isolated, parameters, stand_in, trace


@dataclass(frozen=True)
class Anatomy:
    """down(gating(gate(x), up(x))) * `scale`, by the layers' names. `gate` may make both."""

    gate: str
    up: str | None
    down: str
    gating: Gating
    scale: float
    up_first: bool = False

    def layers(self, module: nn.Module) -> tuple[Any, Any, Any]:
        children = module._modules
        up = None if self.up is None else children[self.up]
        return children[self.gate], up, children[self.down]


class FusedForward(TensorForward):
    def __init__(self, module: nn.Module, anatomy: Anatomy, options: Options) -> None:
        super().__init__(module)
        self.anatomy, self.options = anatomy, options
        self.bypassed = Bypassed(module, called=(anatomy.gate, anatomy.up, anatomy.down))

    def run(self, x: Tensor) -> Tensor | None:
        if not (suits_kernels(x) and self.bypassed.are_unchanged(self.module)):
            return None
        anatomy = self.anatomy
        result = run_layers(
            x,
            *anatomy.layers(self.module),
            anatomy.gating,
            precision=self.options.precision,
            recompute=self.options.recompute,
            up_first=anatomy.up_first,
        )
        return result if anatomy.scale == 1 else result * anatomy.scale


def recognize(module: nn.Module, options: Options) -> Plan | None:
    """None if the module does not even look like a gated MLP."""
    layers = {name: each for name, each in module._modules.items() if is_linear(each)}
    if not _has_the_shape(module, layers):
        if "down_proj" in module._modules and module._modules.keys() & {
            "gate_proj",
            "gate_up_proj",
        }:
            raise Refusal("its layers' in_features and out_features are not a gated MLP's")
        return None
    _check_parts(module, layers)
    anatomy = _dissect(module, layers)
    anatomy = replace(anatomy, gating=replace(anatomy.gating, match_eager=options.match_eager))
    return Plan(_describe(module, anatomy, options), (FusedForward(module, anatomy, options),))


def _has_the_shape(module: nn.Module, layers: dict[str, Any]) -> bool:
    if len(layers) not in (2, 3) or type(module).forward is nn.Module.forward:
        return False
    for *inner, down in itertools.permutations(layers.values()):
        hidden, width = inner[0].in_features, down.in_features
        sizes = {(each.in_features, each.out_features * len(inner)) for each in inner}
        if sizes == {(hidden, 2 * width)} and width > 0:
            # Attention can have this shape. It keeps the width, and takes more arguments.
            return width != hidden or len(parameters(module)) == 1
    return False


def _check_parts(module: nn.Module, layers: dict[str, Any]) -> None:
    if isinstance(module, GatedMLP):
        raise Refusal("it is a cake_jit.nn.GatedMLP, which keeps its own settings")
    if is_replaced(module, "forward"):
        raise Refusal("its forward was already replaced")
    expect_one_argument(module)
    for name, _ in itertools.chain(module.named_parameters(), module.named_buffers()):
        if name.partition(".")[0] not in layers:
            raise Refusal(f"it has {name} besides its linear layers")


def _dissect(module: nn.Module, layers: dict[str, Any]) -> Anatomy:
    graph = trace(module, "forward", opaque=tuple(layers))
    inner, down, scale = _wiring(graph, list(layers))
    width = layers[down].in_features

    def between(*projected: Tensor) -> Tensor:
        """What reaches down, when the inner layers return `projected`."""
        seen: list[Tensor] = []

        def record(x: Tensor) -> Tensor:
            seen.append(x.clone())
            return x

        stubs = {name: lambda _, y=y: y for name, y in zip(inner, projected, strict=True)}
        double = stand_in(module, True, **stubs, **{down: record})
        with isolated(double):
            double.forward(projected[0].new_zeros(()).expand(*projected[0].shape[:-1], 1))
            return seen[0]

    if len(inner) == 1:
        return Anatomy(inner[0], None, down, fit_merged(graph, width, between), scale)
    gating, up_first = fit_pair(graph, width, between)
    gate, up = reversed(inner) if up_first else inner
    return Anatomy(gate, up, down, gating, scale, up_first)


def _wiring(graph: fx.Graph, layers: list[str]) -> tuple[list[str], str, float]:
    """The layers that take the input, in their order; the last layer; and the factor after it."""
    x, *steps, output = graph.nodes
    calls = [node for node in steps if node.op == "call_module"]
    if sorted(str(node.target) for node in calls) != sorted(layers):
        raise Refusal("it does not call each linear layer once")
    if any(len(node.args) != 1 or node.kwargs for node in calls):
        raise Refusal("it passes its layers more than a tensor")
    *inner, down = calls
    if list(x.users) != inner:
        raise Refusal("its input does not go just to gate and up")
    after = steps[steps.index(down) + 1 :]
    scale = scalar_factor(after[0]) if len(after) == 1 and down in after[0].args else None
    if (after and scale is None) or output.args != (steps[-1],):
        raise Refusal("it does more than scale the result of its last layer")
    return [str(node.target) for node in inner], str(down.target), 1.0 if scale is None else scale


def _describe(module: nn.Module, anatomy: Anatomy, options: Options) -> str:
    details = [str(anatomy.gating)]
    details += [f"times {anatomy.scale:g}"] * (anatomy.scale != 1)
    chosen = [options.precision] * (options.precision != "native") + [
        "recompute"
    ] * options.recompute
    if can_fuse(*anatomy.layers(module), anatomy.gating):
        return ", ".join(["gated_mlp", *details, *chosen])
    without = f", so without {' or '.join(chosen)}" if chosen else ""
    return f"gated_act, {', '.join(details)}; its layers are still called{without}"
