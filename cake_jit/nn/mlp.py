"""Recognizes a gated MLP of linear layers, whatever it and they are called."""

import itertools
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from cake_jit.errors import Refusal
from cake_jit.families.gated_mlp.recipes import recipe_for
from cake_jit.nn.base import Dropped, Expected, LeafPatch, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.fit import fit_merged, fit_pair, scalar_factor
from cake_jit.nn.isolation import isolated
from cake_jit.nn.layers import Anatomy, run_each, run_fused, unfused_without, uses_of, why_unfused
from cake_jit.nn.modules import GatedMLP
from cake_jit.nn.options import Options
from cake_jit.nn.plain import Bypassed, is_linear, why_no_kernels, why_unsupported
from cake_jit.nn.probe import expect_one_argument, expect_own, parameters, stand_in, trace
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.released import released
from cake_jit.routing.usage import Use


class MlpPatch(LeafPatch):
    expects_fusion = True  # `gated_mlp` was reported, or one of its settings was asked for

    def __init__(self, module: nn.Module, anatomy: Anatomy, options: Options) -> None:
        super().__init__(module)
        self.anatomy, self.options = anatomy, options
        self.bypassed = Bypassed(module, called=(anatomy.gate, anatomy.up, anatomy.down))

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        return uses_of(module, self.anatomy, self.options, plan)

    def run(self, module: nn.Module, x: Tensor) -> Any:
        anatomy = self.anatomy
        unpatched = why_no_kernels(x) or self.bypassed.why_changed(module)
        unpatched = unpatched or anatomy.gating.why_not_prebuilt(x)
        unpatched, unfused = as_in_forward(module, (unpatched, why_unfused(module, anatomy, x)))
        if unpatched is not None:
            return self.run_original(module, x, unpatched)
        if unfused is None:
            result = run_fused(module, anatomy, self.options, x)
        else:
            if self.expects_fusion:
                self.fall_back(unfused, unfused_without(self.options))
            result = run_each(module, anatomy, x, self)
        return result if anatomy.scale == 1 else result * anatomy.scale


FusedForward = released(MlpPatch)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if the module does not even look like a gated MLP."""
    layers = _layers_of(module)
    if not has_the_shape(module):
        _refuse_by_names(module, layers, context)
        return None
    if isinstance(module, GatedMLP):
        raise Refusal("it is a cake_jit.nn.GatedMLP, which keeps its own settings")
    expect_own(module, "forward")
    expect_one_argument(module)
    options, anatomy = context.options, _dissect(module, layers)
    anatomy = replace(anatomy, gating=replace(anatomy.gating, match_eager=options.match_eager))
    patch = MlpPatch(module, anatomy, options)

    details = str(anatomy.gating) + ("" if anatomy.scale == 1 else f", times {anatomy.scale:g}")
    settings, unfused = options.fused_mlp_settings(), why_unfused(module, anatomy, None)
    if unfused is None and context.planned.keys().isdisjoint(layers.values()):
        if options.precision == "fp8":
            _expect_fp8(layers[anatomy.down].weight)
        return Plan(", ".join(["gated_mlp", details, *settings]), ((module, patch),))
    how, patch.expects_fusion = f"gated_act, {details}; its layers are still called", bool(settings)
    if unfused is None or not settings:
        return Plan(how, ((module, patch),))
    dropped = Dropped(unfused, unfused_without(options))
    return Plan(f"{how}, so without {' or '.join(settings)}", ((module, patch),), dropped)


def _expect_fp8(weight: Tensor) -> None:
    """Raises now what the first call would."""
    if weight.is_cuda and why_unsupported(weight.device) is None:
        recipe_for(weight.device)


def _refuse_by_names(module: nn.Module, layers: dict[str, Any], context: Context) -> None:
    names = module._modules.keys()
    if "down_proj" in names and names & {"gate_proj", "gate_up_proj"}:
        raise Refusal("its layers' in_features and out_features are not a gated MLP's")
    if layers.keys() == {"up_proj", "down_proj"} and not context.children_with(module, TensorPatch):
        raise Refusal("it has no gate, and its activation is left to PyTorch")


def _layers_of(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in module._modules.items() if is_linear(each)}


def has_the_shape(module: nn.Module) -> bool:
    layers = _layers_of(module)
    if len(layers) not in (2, 3) or type(module).forward is nn.Module.forward:
        return False
    for *inner, down in itertools.permutations(layers.values()):
        hidden, width = inner[0].in_features, down.in_features
        sizes = {(each.in_features, each.out_features * len(inner)) for each in inner}
        if sizes == {(hidden, 2 * width)} and width > 0:
            # Attention can have this shape. It keeps the width, and takes more arguments.
            return width != hidden or len(parameters(module)) == 1
    return False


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
