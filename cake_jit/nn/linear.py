"""Puts `reproducible_linear` into a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.reproducible_linear.op import reproducible_linear
from cake_jit.nn.base import Expected, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.plain import has_hooks, has_plain_weights, is_linear
from cake_jit.nn.probe import expect_own
from cake_jit.nn.released import released
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use


class ReproduciblePatch(TensorPatch):
    """What the kernel cannot take is an error, since a fallback would quietly change the bits."""

    is_transient = True

    def run(self, layer: Any, x: Tensor) -> Tensor:
        return reproducible_linear(x, layer.weight, layer.bias).to(x.dtype)

    def uses(self, layer: Any, plan: Expected) -> list[Use]:
        weight = {"weight_dtype": FLOATS[layer.weight.dtype]}
        return [
            Use("reproducible_linear.tiled", {"dtype": FLOATS[each], **weight})
            for each in plan.dtypes
        ]


ReproducibleForward = released(ReproduciblePatch)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if the module multiplies by no matrix of its own, as far as can be seen."""
    has_matrix = len(context.shapes.of(module).get("weight", ())) >= 2
    if isinstance(module, nn.Embedding) or not (has_matrix or is_linear(module)):
        return None
    if type(module) is not nn.Linear:
        raise Refusal(f"it is a {type(module).__module__}.{type(module).__name__}, not nn.Linear")
    expect_own(module, "forward")
    if not has_plain_weights(module):
        raise Refusal("its weights are a tensor subclass, such as sharded or quantized ones")
    if module.weight.dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(f"its weight is {module.weight.dtype}; cast the model to BF16 or FP16 first")
    how = "reproducible_linear"
    if has_hooks(module) or hasattr(module, "_hf_hook"):
        how += "; its hooks still run, and may not be reproducible"
    return Plan(how, ((module, ReproduciblePatch(module)),))
