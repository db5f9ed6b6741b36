"""Recognizes the stacked experts of transformers, and runs them on `moe_experts`.

Where that cannot be, it fuses just their activation. Most implementations gate by calling
`_apply_gate`. The `eager` one is the class's own loop, which mostly spells the activation out; ours
then replaces it.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.nn.base import Dropped, Expected, Patch, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.fit import fit_merged
from cake_jit.nn.gating import Gating
from cake_jit.nn.install import is_replaced
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import Bypassed, why_not_plain
from cake_jit.nn.probe import expect_own, parameters, stand_in, trace
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.released import released
from cake_jit.nn.routers import expect_few_enough
from cake_jit.nn.stacks import IMPLEMENTATION, Stacked, why_waits
from cake_jit.nn.ungated import fit_activation
from cake_jit.routing.usage import Use

_EAGER = ("eager", None)
_CALL_APPLY_GATE = ("auto", "batched_mm", "grouped_mm", "deepgemm", IMPLEMENTATION)
_NEVER_WAIT = ("auto", "batched_mm")  # in decode, so they may be under a CUDA graph
TAKEN_OVER = (*_EAGER, *_NEVER_WAIT, "grouped_mm", IMPLEMENTATION)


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


class FusedExpertsPatch(ExpertsPatch):
    """Its `replaces_loop` is for the calls that it cannot take."""

    def __init__(self, stacked: Stacked) -> None:
        super().__init__()
        self.stacked = stacked

    def call(self, experts: Any, /, *args: Any, **kwargs: Any) -> Any:
        implementation = experts.config._experts_implementation
        if implementation in TAKEN_OVER:
            inputs = in_order(experts, args, kwargs) if kwargs else args
            cause = as_in_forward(self, self._why_not(experts, implementation, inputs))
            if cause is None:
                return self.stacked.run(experts, *inputs)
            if not (inputs and getattr(inputs[0], "is_meta", False)):
                self.fall_back(cause, "its GEMMs are its own")
        return super().call(experts, *args, **kwargs)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        return self.stacked.uses(plan.dtypes[-1], plan.backward)

    def _why_not(self, experts: Any, implementation: str, inputs: tuple[Any, ...]) -> str | None:
        if len(inputs) != 3 or not all(isinstance(each, Tensor) for each in inputs):
            return "it is not called with three tensors"
        cause = self.stacked.why_not(experts, *inputs)
        if cause is None and implementation in _NEVER_WAIT and not torch.is_grad_enabled():
            return why_waits(inputs[0])
        return cause


def in_order(experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    names = parameters(experts)[len(args) :]
    return (*args, *map(kwargs.get, names)) if kwargs.keys() == set(names) else ()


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
    shapes = context.shapes.of(module)
    has_gate = len(shapes.get("gate_up_proj", ())) == 3
    may_fuse = context.fuses_experts and "is_transposed" in vars(module)
    if not (has_gate or (may_fuse and len(shapes.get("up_proj", ())) == 3)):
        _refuse_other_experts(module, context)
        return None
    if not hasattr(type(module), "_apply_gate"):
        raise Refusal("its experts have no _apply_gate to replace")
    if may_fuse and is_replaced(module, "forward"):
        if module.config._experts_implementation == IMPLEMENTATION:  # type: ignore[union-attr]
            if context.options.precision == "fp8" and "down_proj_scale_inv" not in shapes:
                raise Refusal(f'as the "{IMPLEMENTATION}" implementation, it runs without fp8')
            return None
        raise Refusal(
            "its forward was already replaced; under expert parallelism, use "
            f'experts_implementation="{IMPLEMENTATION}"'
        )
    if may_fuse and "down_proj_scale_inv" in shapes:  # only `fp8_weights=False` leaves them to us
        return None
    expect_own(module, "forward", "_apply_gate")
    plan = _plan_activation(module, context) if has_gate else None
    if not may_fuse:
        return plan
    try:
        stacked = describe(module, context)
        _confirm(module, stacked)
    except Refusal as refusal:
        if plan is None:
            raise
        return replace(plan, how=f"{plan.how}; not moe_experts, as {refusal}")

    patches = {patch.method: patch for _, patch in plan.patches} if plan else {}
    fused = FusedExpertsPatch(stacked)
    fused.replaces_loop = getattr(patches.get("forward"), "replaces_loop", False)
    how, dropped = dropped_settings(str(stacked), context, takes_fp8=True)
    return Plan(
        how, tuple((module, each) for each in (patches | {"forward": fused}).values()), dropped
    )


def describe(module: Any, context: Context) -> Stacked:
    """By what transformers' decorator says of the class."""
    if getattr(module, "has_post_expert_norm", False):
        raise Refusal("it normalizes each expert's result")
    expect_few_enough(context.shapes.of(module).get("down_proj", (0,))[0])
    if module.has_gate:
        gating = _fit_gate(module, context)
    elif "act_fn" in module._modules:
        gating = fit_activation(module.act_fn, context)
    else:
        raise Refusal("its experts have no gate and no act_fn")
    gating = replace(gating, match_eager=context.options.match_eager)
    bypassed = Bypassed(module, called=("parametrizations",))
    layout = module.has_gate, module.is_transposed, module.has_bias
    return Stacked(gating, *layout, bypassed, context.options.precision)


def dropped_settings(
    how: str, context: Context, takes_fp8: bool = False
) -> tuple[str, Dropped | None]:
    lacking = [s for s in context.options.fused_mlp_settings() if not (takes_fp8 and s == "fp8")]
    if settings := " or ".join(lacking):
        dropped = Dropped("its experts have no such setting", f"it runs without {settings}")
        return f"{how}; without {settings}", dropped
    return how, None


def _fit_gate(module: Any, context: Context) -> Gating:
    def apply_gate(gate_up: Tensor) -> Any:
        double = stand_in(module, True)
        with isolated(double):
            return double._apply_gate(gate_up)

    if (key := ("_apply_gate", module)) not in context.fits:
        stack = context.shapes.of(module).get("gate_up_proj") or module.gate_up_proj.shape
        width = stack[2 if getattr(module, "is_transposed", False) else 1] // 2
        context.fits[key] = fit_merged(trace(module, "_apply_gate"), max(width, 1), apply_gate)
    gating: Gating = context.fits[key]
    return gating


def _plan_activation(module: nn.Module, context: Context) -> Plan:
    gating = _fit_gate(module, context)
    gate = GatePatch(module, replace(gating, match_eager=context.options.match_eager))
    how, dropped = dropped_settings(f"gated_act in the experts, {gating}", context)
    forward, names = ExpertsPatch(), inspect.unwrap(type(module).forward).__code__.co_names
    forward.replaces_loop = "_apply_gate" not in names
    try:
        if forward.replaces_loop:
            _confirm(module, Stacked(gating, True, False, False, gate.bypassed))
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


def _confirm(module: Any, stacked: Stacked) -> None:
    """Compares the class's loop with ours, on narrow experts and tokens from small to huge."""
    count, tokens, hidden, width = getattr(module, "num_experts", None), 12, 3, 4
    if not isinstance(count, int) or not hasattr(module, "config"):
        raise Refusal("it has no num_experts or no config")
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    projected = 2 * width if stacked.has_gate else width
    stacks = [normal(count, projected, hidden), normal(count, hidden, width)]
    stacks = [each.mT for each in stacks] if stacked.is_transposed else stacks
    biases = [normal(count, projected), normal(count, hidden)]
    tensors = dict(zip(stacked.names, stacks + biases, strict=False))
    x = normal(tokens, hidden) * torch.logspace(-2, 20, tokens, dtype=torch.float64)[:, None]
    weights, chosen = (each[:, :3] for each in normal(tokens, count).sigmoid().sort())
    for training in (True, False):
        config = SimpleNamespace(_experts_implementation="eager")
        double = stand_in(module, training, config=config, **tensors)
        expected = stacked.in_pytorch(double, x, chosen, weights)
        with isolated(double):
            found = double.forward(x, chosen, weights)
            if not torch.allclose(found, expected, rtol=1e-9, atol=1e-12):
                raise Refusal("its loop computes something else")
