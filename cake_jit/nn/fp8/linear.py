"""Recognizes a linear layer with FP8 weights, and runs it on `fp8_linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.fp8_gemm.op import fp8_linear
from cake_jit.nn.base import Expected, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.fp8 import forms, weights
from cake_jit.nn.fp8.inputs import QuantizedInput, TakesCodes
from cake_jit.nn.install import slot_within_split
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import is_linear, parameter
from cake_jit.nn.prebuilt import forbids_compiling
from cake_jit.nn.probe import expect_one_argument, expect_own, settings_of, stand_in
from cake_jit.nn.stacks import dtype_in_gemms
from cake_jit.routing.usage import Use


class Fp8LinearPatch(TakesCodes):
    def run(self, layer: nn.Module, x: Tensor) -> Any:
        obstacle = weights.obstacle(layer, ("weight",), x)
        if obstacle is None and forbids_compiling():
            obstacle = weights.not_prebuilt(x, forms.of_linear(dtype_in_gemms(x)))
        if obstacle is None:
            return fp8_linear(x, weights.pair(layer, "weight"), bias_of(layer, x.dtype))
        if not x.is_meta:
            self.fall_back(obstacle.cause, obstacle.instead)
        if obstacle.runs_own_code:
            return self.original(layer, x)
        return weights.dequantized_linear(x, weights.pair(layer, "weight"), bias_of(layer, x.dtype))

    def run_quantized(self, layer: nn.Module, x: QuantizedInput) -> Tensor:
        weight, bias = weights.pair(layer, "weight"), bias_of(layer, x.dtype)
        return fp8_linear(x.values, weight, bias, dtype=x.dtype)

    def why_needs_tensor(self, layer: nn.Module) -> str | None:
        return weights.why_not_fp8(layer, "weight")

    def uses(self, layer: nn.Module, plan: Expected) -> list[Use]:
        return forms.of_linear(plan.dtypes[-1])


def bias_of(layer: nn.Module, dtype: torch.dtype) -> Tensor | None:
    """A checkpoint's may have any dtype."""
    bias: Tensor | None = parameter(layer, "bias")
    return bias if bias is None or bias.dtype == dtype else bias.to(dtype)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None unless it is a linear layer with scales beside its weight."""
    if not (is_linear(module) and weights.has_scales(module, "weight", context)):
        return None
    weights.expect_blocks(module, "weight", context)
    if slot_within_split(module) is None:
        expect_own(module, "forward")
    expect_one_argument(module)
    if (key := (type(module), settings_of(module))) not in context.fits:
        _confirm(module)
        context.fits[key] = True
    return Plan("fp8_linear", ((module, Fp8LinearPatch(module)),))


def _confirm(module: Any) -> None:
    """With a weight that is not quantized, since its FP8 GEMM needs a GPU and the hub."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((2, 4, 6), (8, 6), (8,))
    )
    for training in (True, False):
        double = stand_in(module, training, weight=weight, bias=bias)
        try:
            with isolated(double):
                is_same = torch.equal(double.forward(x), F.linear(x, weight, bias))
        except Refusal:
            is_same = False
        if not is_same:
            raise Refusal("its forward could not be confirmed to be just one GEMM")
