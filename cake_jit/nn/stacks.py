"""Runs a module's stacks of experts on `moe_experts`."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.families.moe_experts.op import moe_experts
from cake_jit.jit.family import Value
from cake_jit.nn.fp8 import forms
from cake_jit.nn.gating import Gating
from cake_jit.nn.plain import Bypassed, device_type, parameter, why_not_beside, why_not_plain
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use

IMPLEMENTATION = "cake_jit"  # its name in transformers

_FORWARD = ("gate_up", "down")
_BACKWARD = ("gates_grad", "x_grad", "gate_up_weight_grad", "down_weight_grad")


@dataclass(frozen=True)
class Stacked:
    """How a module holds its experts, in the words of transformers."""

    gating: Gating
    has_gate: bool
    is_transposed: bool
    has_bias: bool
    bypassed: Bypassed
    precision: str = "native"

    @property
    def names(self) -> tuple[str, ...]:
        """Of the weights, and then of any biases."""
        first = "gate_up_proj" if self.has_gate else "up_proj"
        biases = (f"{first}_bias", "down_proj_bias") if self.has_bias else ()
        return first, "down_proj", *biases

    def run(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        first, down, first_bias, down_bias = self.tensors(module)
        result = moe_experts(
            x,
            first,
            down,
            ids,
            weights,
            activation=self.gating.activation,
            gate_up_bias=first_bias,
            down_bias=down_bias,
            gated=self.has_gate,
            interleaved=self.gating.interleaved,
            match_eager=self.gating.match_eager,
            precision=self.precision,
        )
        return result.to(x.dtype)

    def in_pytorch(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """What `run` computes, for a few tokens."""
        first, down, *biases = self.tensors(module)
        result = torch.zeros_like(x)
        for token, choice in torch.ones_like(ids).nonzero().tolist():
            e = ids[token, choice]
            first_bias, down_bias = (each if each is None else each[e] for each in biases)
            y = F.linear(x[token], first[e], first_bias)
            y = self.gating.in_pytorch(y, None if self.has_gate else torch.ones_like(y))
            result[token] += F.linear(y, down[e], down_bias) * weights[token, choice]
        return result

    def why_not(self, module: nn.Module, x: Tensor, *choices: Tensor) -> str | None:
        """`choices` are the ids and the weights, if they exist yet."""
        cause = why_not_plain(x) or self.bypassed.why_changed(module)
        if cause is not None:
            return cause
        if choices and (cause := why_not_beside(choices[1], "routing")):
            return cause
        dtype = dtype_in_gemms(x)
        for name in self.names:
            # An adapter's parametrization would merge its weight just to be asked.
            stack = module._parameters.get(name)
            if stack is not None and (cause := why_not_beside(stack, name)):
                return cause
            if stack is not None and dtype_in_gemms(stack) != dtype:
                return f"its {name} and its input differ in dtype"
        if not forbids_compiling():
            return None
        if self.precision == "fp8":
            return why_not_prebuilt(x.device, forms.of_experts_linear(dtype))
        return why_not_prebuilt(x.device, self.uses(dtype, torch.is_grad_enabled()))

    def uses(self, dtype: torch.dtype, backward: bool) -> list[Use]:
        if self.precision == "fp8":
            found = forms.of_trained_experts(self.gating, self.has_gate, dtype, backward)
            return found + self.backward_uses(dtype) if backward else found
        return self._uses(_FORWARD + _BACKWARD if backward else _FORWARD, dtype)

    def backward_uses(self, dtype: torch.dtype) -> list[Use]:
        return self._uses(_BACKWARD, dtype)

    def _uses(self, names: tuple[str, ...], dtype: torch.dtype) -> list[Use]:
        shared: dict[str, Value] = {"dtype": FLOATS[dtype], "transposed": self.is_transposed}
        layout = {"gated": self.has_gate, "interleaved": self.gating.interleaved}
        activating = shared | self.gating.options(dtype) | layout
        return [
            Use(f"moe_experts.{form}", activating if form in ("gate_up", "gates_grad") else shared)
            for form in names
        ]

    def tensors(self, module: nn.Module) -> list[Any]:
        first, down, *biases = (parameter(module, name) for name in self.names)
        weights = [first.mT, down.mT] if self.is_transposed else [first, down]
        return [*weights, *(biases or [None, None])]

    def __str__(self) -> str:
        words = [f"moe_experts, {self.gating}", *([] if self.has_gate else ["with no gate"])]
        return ", ".join(words if self.precision == "native" else [*words, self.precision])


def why_waits(x: Tensor) -> str | None:
    """Where PyTorch has no grouped kernel, it reads the experts' counts back from the GPU."""
    if x.is_cuda and not _has_grouped_kernel(x.device, dtype_in_gemms(x)):
        return "grouped GEMMs would wait for this GPU in this dtype"
    return None


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return (_major(device), dtype) in [
        (9, torch.bfloat16),
        (9, torch.float16),
        (10, torch.bfloat16),
    ]


@functools.cache
def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


# As `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo.
vars(_has_grouped_kernel)["_dynamo_marked_constant"] = True


def dtype_in_gemms(tensor: Tensor) -> torch.dtype:
    kind = device_type(tensor)
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
