"""Puts `group_norm` into an `nn.GroupNorm`, for the calls in which it is faster than PyTorch's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from cake_jit.families.group_norm.op import group_norm
from cake_jit.nn.base import Expected, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.norm_patch import autocast_widens
from cake_jit.nn.normalizing import why_no_norm
from cake_jit.nn.plain import device_type, parameter
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.probe import expect_forward_of
from cake_jit.ops.arguments import FLOATS, any_requires_grad
from cake_jit.routing.usage import Use

FASTER_ON = ("cuda",)
# Up to this many values, our backward costs the host more than it saves the GPU.
FEW_VALUES = 2**22
_AUTOCAST_WIDENS = autocast_widens("group_norm")


class GroupNormPatch(TensorPatch):
    def run(self, module: Any, x: Tensor) -> Any:
        kind = device_type(x)
        if kind not in FASTER_ON:
            return self.original(module, x)
        weight, bias = parameter(module, "weight"), parameter(module, "bias")
        backward = any_requires_grad(x, weight, bias)
        if backward and not is_compiling() and x.numel() <= FEW_VALUES:
            return self.original(module, x)
        widens = kind in _AUTOCAST_WIDENS and torch.is_autocast_enabled(kind)
        cause = why_no_norm(x, weight, bias)
        if cause is None and not widens and any(_differs(each, x) for each in (weight, bias)):
            cause = "its input and its weights differ in dtype"
        if cause is None and forbids_compiling():
            dtype = torch.float32 if widens else x.dtype
            cause = why_not_prebuilt(x.device, _uses(dtype, backward))
        if cause:
            return self.run_original(module, x, cause)
        if widens:
            x, weight, bias = x.float(), _widened(weight), _widened(bias)
        # On a GPU, PyTorch's result always has channels first, and a later view may rely on it.
        return group_norm(x.contiguous(), module.num_groups, weight, bias, module.eps)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        dtype = torch.float32 if plan.autocast else plan.dtypes[0]
        return _uses(dtype, plan.backward)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    if not isinstance(module, nn.GroupNorm):
        return None
    expect_forward_of(module, nn.GroupNorm)
    return Plan("group_norm, on a GPU", ((module, GroupNormPatch(module)),))


def _differs(vector: Tensor | None, x: Tensor) -> bool:
    return vector is not None and vector.dtype != x.dtype


def _widened(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.float()


def _uses(dtype: torch.dtype, backward: bool) -> list[Use]:
    forms = ("group_norm.fwd", "group_norm.bwd") if backward else ("group_norm.fwd",)
    return [Use(form, {"dtype": FLOATS[dtype]}) for form in forms]
