"""Recognizes the activation of an MLP with no gate. The MLP's own code goes on calling it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.gated_act.ungated import act
from cake_jit.nn import mlp
from cake_jit.nn.base import Expected, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.fit import fit_pair
from cake_jit.nn.gating import Gating
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import why_not_plain
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.probe import expect_one_argument, expect_own, stand_in, trace
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.routing.usage import Use

_SOME_WIDTH = 8


class ActivationPatch(TensorPatch):
    def __init__(self, module: nn.Module, gating: Gating) -> None:
        super().__init__(module)
        self.gating = gating

    def run(self, module: nn.Module, x: Tensor) -> Any:
        cause = why_not_plain(x) or (None if x.dim() else "its input is a scalar")
        if cause is None and forbids_compiling():
            uses = self.gating.uses(x.dtype, any_requires_grad(x), gated=False)
            cause = why_not_prebuilt(x.device, uses)
        if cause is not None:
            return self.run_original(module, x, cause)
        return act(x, activation=self.gating.activation, match_eager=self.gating.match_eager)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        return self.gating.uses(plan.dtypes[-1], plan.backward, gated=False)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None unless the module is such an activation. Its siblings may be anything."""
    parent = context.parents.get(module)
    if parent is None or module._modules or context.shapes.of(module):
        return None
    if not _projects_up_and_down(parent, context):
        return None
    try:
        gating = fit_activation(module, context)
    except Refusal:
        return None
    if gating.activation.kind == "relu":  # PyTorch's is one kernel too, and keeps less for backward
        return None
    # Only a sigmoid with a factor has steps to round between.
    match_eager = context.options.match_eager and gating.activation.alpha != 1
    patch = ActivationPatch(module, replace(gating, match_eager=match_eager))
    return Plan(f"act, {gating}", ((module, patch),))


def _projects_up_and_down(parent: nn.Module, context: Context) -> bool:
    """Two layers in a row, or stacks of them; or just the first and its activation, as in BERT."""
    if [name for name, shape in context.shapes.of(parent).items() if len(shape) == 3] == _STACKS:
        return not context.fuses_experts
    sizes = [each for child in parent.children() if (each := _features(child))]
    if len(sizes) == 2:
        return sizes[0][1] == sizes[1][0] and not mlp.has_the_shape(parent)
    return len(sizes) == 1 and len(parent._modules) == 2 and sizes[0][0] < sizes[0][1]


_STACKS = ["up_proj", "down_proj"]


def _features(layer: Any) -> tuple[int, int] | None:
    """In and out. The second pair of names is that of GPT-2's `Conv1D`."""
    for names in ("in_features", "out_features"), ("nx", "nf"):
        first, second = (getattr(layer, name, None) for name in names)
        if isinstance(first, int) and isinstance(second, int):
            return first, second
    return None


def fit_activation(module: nn.Module, context: Context) -> Gating:
    expect_own(module, "forward")
    expect_one_argument(module)
    graph = trace(module, "forward")

    def times_up(x: Tensor, up: Tensor) -> Any:
        double = stand_in(module, True)
        with isolated(double):
            result = double.forward(x) * up
        if x._version:
            raise Refusal("it works in place")
        return result

    key = type(module), str(graph)
    if key not in context.fits:
        context.fits[key] = None
        context.fits[key], _ = fit_pair(graph, _SOME_WIDTH, times_up)
    gating: Gating | None = context.fits[key]
    if gating is None:
        raise Refusal("its activation is none that Activation describes")
    return gating
