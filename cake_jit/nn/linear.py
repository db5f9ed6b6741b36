"""Puts `reproducible_linear` into a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.nn.install import Plan, TensorForward, is_replaced
from cake_jit.nn.options import Options
from cake_jit.nn.plain import has_hooks, has_plain_weights, is_linear
from cake_jit.nn.probe import Refusal
from cake_jit.ops.reproducible_linear import reproducible_linear


class ReproducibleForward(TensorForward):
    """What the kernel cannot take is an error, since a fallback would quietly change the bits."""

    def run(self, x: Tensor) -> Tensor:
        layer: Any = self.module
        return reproducible_linear(x, layer.weight, layer.bias).to(x.dtype)


def recognize(module: nn.Module, options: Options) -> Plan | None:
    """None if the module multiplies by no matrix of its own, as far as can be seen."""
    weight = module._parameters.get("weight")
    has_matrix = weight is not None and weight.dim() >= 2 and not isinstance(module, nn.Embedding)
    if not (has_matrix or is_linear(module)):
        return None
    if type(module) is not nn.Linear:
        raise Refusal(f"it is a {type(module).__module__}.{type(module).__name__}, not nn.Linear")
    if is_replaced(module, "forward"):
        raise Refusal("its forward was already replaced")
    if not has_plain_weights(module):
        raise Refusal("its weights are a tensor subclass, such as sharded or quantized ones")
    if module.weight.dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(f"its weight is {module.weight.dtype}; cast the model to BF16 or FP16 first")
    is_hooked = has_hooks(module) or hasattr(module, "_hf_hook")
    how = "reproducible_linear" + "; its hooks still run, and may not be reproducible" * is_hooked
    return Plan(how, (ReproducibleForward(module),))
