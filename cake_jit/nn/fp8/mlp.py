"""Runs a gated MLP whose layers all have FP8 weights as one `gated_mlp`."""

from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.families.gated_mlp.op import gated_mlp
from cake_jit.nn import mlp
from cake_jit.nn.base import Expected, LeafPatch, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.fp8 import forms, weights
from cake_jit.nn.fp8.inputs import QuantizedInput, TakesCodes, is_unhooked
from cake_jit.nn.fp8.linear import Fp8LinearPatch, bias_of
from cake_jit.nn.install import patches_of
from cake_jit.nn.layers import Anatomy, run_each
from cake_jit.nn.norm_patch import runs_only_our_forward
from cake_jit.nn.plain import Bypassed, why_no_kernels, why_subclass, why_watched
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.stacks import dtype_in_gemms
from cake_jit.quantized import Quantized
from cake_jit.routing.usage import Use


class Fp8MlpPatch(TakesCodes, LeafPatch):
    """Its layers have patches of their own, so no fallback needs the hub."""

    def __init__(self, module: nn.Module, anatomy: Anatomy, recompute: bool) -> None:
        super().__init__(module)
        self.anatomy, self.recompute = anatomy, recompute
        self.layers = tuple(filter(None, (anatomy.gate, anatomy.up, anatomy.down)))
        self.bypassed = Bypassed(module, called=self.layers)

    def run(self, module: nn.Module, x: Tensor) -> Any:
        unpatched = why_no_kernels(x) or self.bypassed.why_changed(module)
        unpatched, unfused = as_in_forward(module, (unpatched, self._why_unfused(module, x)))
        if unpatched is not None:
            return self.run_original(module, x, unpatched)
        if unfused is None:
            return self._scaled(self._run_fused(module, x, x.dtype))
        self.fall_back(unfused, "its layers are called")
        return self._scaled(run_each(module, self.anatomy, x, self))

    def run_quantized(self, module: nn.Module, x: QuantizedInput) -> Tensor:
        return self._scaled(self._run_fused(module, x.values, x.dtype))

    def why_needs_tensor(self, module: nn.Module) -> str | None:
        return self.bypassed.why_changed(module) or self._why_called(module)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        return forms.of_frozen_mlp(self.anatomy.gating, plan.dtypes[-1], plan.backward)

    def _why_unfused(self, module: nn.Module, x: Tensor) -> str | None:
        cause = self._why_called(module) or why_watched() or why_subclass(x, "input")
        if cause is None and forbids_compiling():
            return why_not_prebuilt(x.device, forms.of_linear(dtype_in_gemms(x)))
        return cause

    def _why_called(self, module: nn.Module) -> str | None:
        for name in self.layers:
            layer: Any = module._modules[name]
            if not isinstance(patches_of(layer).get("forward"), Fp8LinearPatch):
                return f"its {name} is a {type(layer).__module__}.{type(layer).__name__}"
            if not runs_only_our_forward(layer):
                return f"its {name} has a hook or a replaced forward"
            if cause := weights.why_not_fp8(layer, "weight"):
                return cause
        return None

    def _run_fused(self, module: nn.Module, x: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
        (gate, up, down), gating = self.anatomy.layers(module), self.anatomy.gating
        return gated_mlp(
            x,
            weights.pair(gate, "weight"),
            None if up is None else weights.pair(up, "weight"),
            weights.pair(down, "weight"),
            gate_bias=bias_of(gate, dtype),
            up_bias=None if up is None else bias_of(up, dtype),
            down_bias=bias_of(down, dtype),
            activation=gating.activation,
            match_eager=gating.match_eager,
            recompute=self.recompute,
            dtype=dtype if isinstance(x, Quantized) else None,
        )

    def _scaled(self, result: Tensor) -> Tensor:
        return result if self.anatomy.scale == 1 else result * self.anatomy.scale


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None unless it is a gated MLP, and each of its layers is to run on `fp8_linear`."""
    layers = context.children_with(module, Fp8LinearPatch)
    plan = mlp.recognize(module, context) if layers else None
    if plan is None:
        return None
    unfused: Any = plan.patches[0][1]
    anatomy, recompute = unfused.anatomy, context.options.recompute
    patch = Fp8MlpPatch(module, anatomy, recompute)
    if anatomy.gating.interleaved or set(patch.layers) != set(layers):
        return plan
    if not all(map(is_unhooked, map(module.get_submodule, layers))):
        return plan
    words = ["gated_mlp", str(anatomy.gating)]
    words += [] if anatomy.scale == 1 else [f"times {anatomy.scale:g}"]
    words += ["FP8 weights", "recompute"] if recompute else ["FP8 weights"]
    return Plan(", ".join(words), ((module, patch),))
