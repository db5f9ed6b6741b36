"""Recognizes stacked experts with FP8 weights, and runs them on `moe_experts`.

Where that cannot be, each expert runs on `fp8_linear`, with the module's own activation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.fp8_gemm.op import fp8_linear
from cake_jit.nn import experts as stacked_experts
from cake_jit.nn.base import Expected, Patch, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.experts import TAKEN_OVER, dropped_settings, in_order
from cake_jit.nn.fallbacks import Reporter
from cake_jit.nn.fp8 import forms, weights
from cake_jit.nn.install import is_replaced
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import why_not_beside
from cake_jit.nn.prebuilt import forbids_compiling
from cake_jit.nn.probe import expect_own, settings_of, stand_in
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.stacks import Stacked, dtype_in_gemms
from cake_jit.routing.usage import Use

_EACH = "each expert runs by itself"


class Fp8Stacked(Stacked):
    def why_not(self, module: nn.Module, x: Tensor, *choices: Tensor) -> str | None:
        """Ask `weights.obstacle` first."""
        return self.bypassed.why_changed(module) or why_not_beside(choices[1], "routing")

    def uses(self, dtype: torch.dtype, backward: bool) -> list[Use]:
        native = self.backward_uses(dtype) if backward else []
        return forms.of_experts(self.gating, self.has_gate, dtype) + native

    def tensors(self, module: nn.Module) -> list[Any]:
        return [*(weights.pair(module, name) for name in self.names), None, None]

    def __str__(self) -> str:
        return f"{super().__str__()}, FP8 weights"


@dataclass(frozen=True)
class Fp8Experts:
    """With no `stacked`, `moe_experts` cannot take them."""

    names: tuple[str, str]
    stacked: Fp8Stacked | None
    how: str  # the report's words

    def run(self, module: Any, reporter: Reporter, *inputs: Tensor) -> Tensor | None:
        """None if the module's own code has to run. The inputs are tokens, ids and weights."""
        x, stacked = inputs[0], self.stacked
        obstacle = weights.obstacle(module, self.names, x)
        if obstacle is None and forbids_compiling():
            uses = forms.of_linear if stacked is None else forms.of_experts_linear
            obstacle = weights.not_prebuilt(x, uses(dtype_in_gemms(x)))
        if obstacle is not None:
            reporter.fall_back(obstacle.cause, obstacle.instead)
            if obstacle.runs_own_code:
                return None
            return self._run_each(module, weights.dequantized_linear, *inputs)
        if stacked is not None:
            cause = as_in_forward(module, stacked.why_not(module, *inputs))
            if cause is None:
                return stacked.run(module, *inputs)
            reporter.fall_back(cause, _EACH)
        return self._run_each(module, fp8_linear, *inputs)

    def uses(self, dtype: torch.dtype, backward: bool) -> list[Use]:
        if self.stacked is None:
            return forms.of_linear(dtype)
        return self.stacked.uses(dtype, backward)

    def _run_each(self, module: Any, linear: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        stacks = [weights.pair(module, name) for name in self.names]

        def project(x: Tensor, stack: int, expert: int) -> Tensor:
            codes, scales = stacks[stack]
            return linear(x, (codes[expert], scales[expert]))

        return _loop(module, project, *inputs)


class Fp8ExpertsPatch(Patch):
    def __init__(self, experts: Fp8Experts) -> None:
        super().__init__()
        self.experts = experts

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        implementation = module.config._experts_implementation
        inputs = in_order(module, args, kwargs) if kwargs else args
        if implementation not in TAKEN_OVER:
            self.fall_back(f"the {implementation} implementation was chosen")
        elif len(inputs) != 3 or not all(isinstance(each, Tensor) for each in inputs):
            self.fall_back("it is not called with three tensors")
        elif inputs[0].is_meta:
            return torch.empty_like(inputs[0])
        elif (result := self.experts.run(module, self, *inputs)) is not None:
            return result
        return self.original(module, *args, **kwargs)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        return self.experts.uses(plan.dtypes[-1], plan.backward)


def _loop(
    module: Any, project: Callable[[Tensor, int, int], Tensor], x: Tensor, ids: Tensor, by: Tensor
) -> Tensor:
    """`project(x, 0, expert)` is an expert's first layer, and with 1 its last."""
    activate = module._apply_gate if module.has_gate else module.act_fn
    result = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in ids[ids < module.num_experts].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        y = project(activate(project(x[tokens], 0, expert)), 1, expert)
        result.index_add_(0, tokens, y.to(result.dtype) * by[tokens, slots, None].to(result.dtype))
    return result.to(x.dtype)


def is_candidate(module: nn.Module, context: Context) -> bool:
    return "has_gate" in vars(module) and weights.has_scales(module, "down_proj", context)


def describe(module: Any, context: Context) -> Fp8Experts:
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    for name in names:
        if not weights.has_scales(module, name, context):
            raise Refusal(f"its {name} has no scales")
        weights.expect_blocks(module, name, context)
    if module.has_bias or module.is_transposed or getattr(module, "has_post_expert_norm", False):
        raise Refusal("its FP8 experts have biases or norms, or are transposed")
    if (key := (type(module), type(module.act_fn), settings_of(module))) not in context.fits:
        _confirm(module, names)
        context.fits[key] = True
    try:
        if any(size % 8 for size in context.shapes.of(module)["down_proj"][1:]):
            raise Refusal("its widths are not multiples of 8")
        found = stacked_experts.describe(module, context)
    except Refusal as refusal:
        how = f"fp8_linear for each expert; not moe_experts, as {refusal}"
        return Fp8Experts(names, None, how)
    stacked = Fp8Stacked(found.gating, found.has_gate, False, False, found.bypassed)
    return Fp8Experts(names, stacked, str(stacked))


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None unless it stacks experts with scales. A replaced `forward` is judged as any experts'."""
    if not is_candidate(module, context) or is_replaced(module, "forward"):
        return None
    expect_own(module, "_apply_gate")
    experts = describe(module, context)
    how, dropped = dropped_settings(experts.how, context, takes_fp8=True)
    return Plan(how, ((module, Fp8ExpertsPatch(experts)),), dropped)


def _confirm(module: Any, names: tuple[str, str]) -> None:
    """With weights that are not quantized, since its FP8 GEMMs need a GPU and the hub."""
    count, tokens, hidden, width = module.num_experts, 12, 3, 4
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    stacks = normal(count, width * (1 + module.has_gate), hidden), normal(count, hidden, width)
    tensors = dict(zip(names, stacks, strict=True))
    tensors |= {name + weights.SCALES: torch.ones(count, 1, 1) for name in names}
    by, ids = (each[:, :3] for each in normal(tokens, count).sigmoid().sort())
    inputs = normal(tokens, hidden), ids, by
    for training in (True, False):
        config = SimpleNamespace(_experts_implementation="eager")
        double = stand_in(module, training, config=config, **tensors)
        with isolated(double):
            expected = _loop(double, lambda x, i, e: F.linear(x, stacks[i][e]), *inputs)
            if not torch.allclose(double.forward(*inputs), expected, atol=1e-5):  # it sums in FP32
                raise Refusal("its loop computes something else")
