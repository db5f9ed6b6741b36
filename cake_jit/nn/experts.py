"""Recognizes the stacked experts of transformers, and fuses their activation.

Most of its implementations gate by calling `_apply_gate`. The `eager` one is the class's own loop,
which mostly spells the activation out; ours then replaces it.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.nn.base import Dropped, Expected, Patch, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.fit import fit_merged
from cake_jit.nn.gating import Gating
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import Bypassed, why_not_plain
from cake_jit.nn.probe import expect_own, stand_in, trace
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.refusal import Refusal
from cake_jit.nn.released import released
from cake_jit.routing.usage import Use

_EAGER = ("eager", None)
_CALL_APPLY_GATE = ("auto", "batched_mm", "grouped_mm", "deepgemm")


class GatePatch(TensorPatch):
    method = "_apply_gate"

    def __init__(self, module: nn.Module, gating: Gating) -> None:
        super().__init__(module)
        self.gating, self.bypassed = gating, Bypassed(module)

    def run(self, module: nn.Module, x: Tensor) -> Any:
        cause = as_in_forward(module, why_not_plain(x) or self.bypassed.why_changed(module))
        cause = cause or self.gating.why_not_prebuilt(x)
        return self.gating(x) if cause is None else self.run_original(module, x, cause)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        """Autocast does not reach every implementation's GEMMs."""
        return [use for dtype in plan.dtypes for use in self.gating.uses(dtype, plan.backward)]


class ExpertsPatch(Patch):
    """Sees to it that `_apply_gate` is called, or says that it is not."""

    replaces_loop = True

    def call(self, experts: Any, /, *args: Any, **kwargs: Any) -> Any:
        implementation = experts.config._experts_implementation
        if implementation in _EAGER and self.replaces_loop:
            if len(args) == 3 and not kwargs:
                return _loop(experts, experts._apply_gate, *args)
            self.fall_back("it is not called with three positional tensors")
        elif implementation not in _EAGER + _CALL_APPLY_GATE:
            self.fall_back(f"the {implementation} implementation has its own activation")
        return self.original(experts, *args, **kwargs)


FusedGate, FusedLoop = released(GatePatch), released(ExpertsPatch)


def _loop(
    experts: Any, gating: Callable[[Tensor], Tensor], x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`chosen` and `weights` are `[tokens, top_k]`. An index past the last is another rank's."""
    gate_up, down, result = experts.gate_up_proj, experts.down_proj, torch.zeros_like(x)
    for expert in chosen[chosen < experts.num_experts].unique().tolist():
        slots, tokens = torch.where(expert == chosen.T)
        y = F.linear(gating(F.linear(x[tokens], gate_up[expert])), down[expert])
        result.index_add_(0, tokens, (y * weights[tokens, slots, None]).to(x.dtype))
    return result


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if the module holds no stack of experts."""
    if len(stack := context.shapes.of(module).get("gate_up_proj", ())) < 3:
        _refuse_other_experts(module, context)
        return None
    if not hasattr(type(module), "_apply_gate"):
        raise Refusal("its experts have no _apply_gate to replace")
    expect_own(module, "forward", "_apply_gate")

    def apply_gate(gate_up: Tensor) -> Any:
        double = stand_in(module, True)
        with isolated(double):
            return double._apply_gate(gate_up)

    width = stack[2 if getattr(module, "is_transposed", False) else 1] // 2
    gating = fit_merged(trace(module, "_apply_gate"), max(width, 1), apply_gate)
    gate = GatePatch(module, replace(gating, match_eager=context.options.match_eager))
    how, dropped = f"gated_act in the experts, {gating}", None
    if settings := " or ".join(context.options.fused_mlp_settings()):
        how += "; precision and recompute do not apply"
        dropped = Dropped("the experts' GEMMs are not cake_jit's", f"it runs without {settings}")

    forward, names = ExpertsPatch(), inspect.unwrap(type(module).forward).__code__.co_names
    forward.replaces_loop = "_apply_gate" not in names
    try:
        if forward.replaces_loop:
            _confirm_loop(module, gating, training=True)
            _confirm_loop(module, gating, training=False)
    except Refusal as refusal:
        how += f"; not in the eager implementation, as {refusal}"
        forward.replaces_loop = False
    if not hasattr(getattr(module, "config", None), "_experts_implementation"):
        return Plan(how, ((module, gate),), dropped)
    return Plan(how, ((module, gate), (module, forward)), dropped)


def _refuse_other_experts(module: nn.Module, context: Context) -> None:
    if not ("Experts" in type(module).__name__ or "num_experts" in vars(module)):
        return
    context.shapes.expect_known(module)
    shapes = context.shapes.of(module)
    stacks = [name for name, shape in shapes.items() if len(shape) == 3 and "bias" not in name]
    if stacks == ["up_proj", "down_proj"]:
        if context.children_with(module, TensorPatch):
            return
        raise Refusal("its experts have no gate, and their activation is left to PyTorch")
    if stacks:
        raise Refusal(f"its experts are stacked as {', '.join(stacks)}, not as gate_up_proj")


def _confirm_loop(module: Any, gating: Gating, training: bool) -> None:
    """Compares the class's loop with ours, on narrow experts and tokens from small to huge."""
    count, tokens, hidden, width = getattr(module, "num_experts", None), 12, 3, 4
    if not isinstance(count, int) or not hasattr(module, "config"):
        raise Refusal("it has no num_experts or no config")
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    double = stand_in(
        module,
        training,
        config=SimpleNamespace(_experts_implementation="eager"),
        gate_up_proj=normal(count, 2 * width, hidden),
        down_proj=normal(count, hidden, width),
    )
    x = normal(tokens, hidden) * torch.logspace(-2, 20, tokens, dtype=torch.float64)[:, None]
    weights, chosen = normal(tokens, min(count, 3)).sigmoid().sort(descending=True)
    expected = _loop(double, gating.in_pytorch, x, chosen, weights)
    with isolated(double):
        if not torch.allclose(double.forward(x, chosen, weights), expected, rtol=1e-9, atol=1e-12):
            raise Refusal("its loop computes something else")
