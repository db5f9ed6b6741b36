"""Has a layer's norm quantize its result, where FP8 layers are all that read it."""

import ast
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.families.rms_norm.op import add_rms_norm_quantize, rms_norm_quantize
from cake_jit.nn import handover, residual
from cake_jit.nn.base import Expected, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.fp8 import forms
from cake_jit.nn.fp8.inputs import QuantizedInput, TakesCodes
from cake_jit.nn.fp8.readers import Reader, readers_of, reads_of_result, why_needs_tensor
from cake_jit.nn.install import patches_of
from cake_jit.nn.norm_patch import Fitted, patch_of, runs_only_our_forward
from cake_jit.nn.normalizing import beside
from cake_jit.nn.plain import why_watched
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.residual import ResidualPatch, are_alike, next_norm
from cake_jit.nn.residual_sites import Joins
from cake_jit.nn.rewrite import PATCH, Source
from cake_jit.nn.stacks import dtype_in_gemms
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.routing.usage import Use

_FORMAT = "fp8_block"


class QuantizingPatch(ResidualPatch):
    """`readers` has those of each norm that quantizes, by the norm's name.

    No tensor exists beside the codes, so they cannot go stale. Where one may be needed, for a hook,
    an adapter or a gradient, the norm gives just that tensor and each layer quantizes for itself.
    """

    def __init__(
        self, cls: type[nn.Module], norms: frozenset[str], readers: dict[str, tuple[Reader, ...]]
    ) -> None:
        super().__init__(cls, norms, frozenset(readers))
        self.readers = readers

    @staticmethod
    def edit(source: Source, *settings: Any) -> Joins | None:
        """`PATCH.fork(self.NAME, x)` becomes `PATCH.fork_quantized(self, "NAME", x)`, and so on."""
        norms, quantizing = settings
        found = ResidualPatch.edit(source, norms)
        for node in ast.walk(source.tree):
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name(owner)) as method, [ast.Attribute(layer, name), *_]
                ) if owner == PATCH and method.attr != "add_last" and name in quantizing:
                    method.attr += "_quantized"
                    node.args[:1] = layer, ast.copy_location(ast.Constant(name), node)
        return found

    def add_and_norm_quantized(self, layer: Any, name: str, a: Any, b: Any) -> tuple[Any, Any]:
        fitted = self.fit(layer, name, a, b)
        if fitted is None:
            return self.add_and_norm(getattr(layer, name), a, b)
        return _add_and_quantize(fitted, a, b)

    def fork_quantized(self, layer: Any, name: str, x: Any) -> tuple[Any, Any]:
        if (handed := handover.take(layer, x)) is not None:
            return handed, x
        fitted = self.fit(layer, name, x)
        if fitted is None:
            return self.fork(getattr(layer, name), x)
        codes = rms_norm_quantize(x, beside(x, fitted.weight), **_keywords(fitted))
        return QuantizedInput(codes, x.dtype), x

    def add_last(self, layer: nn.Module, a: Any, b: Any) -> Any:
        """The codes are left for the next layer, not for its norm, which anyone may call."""
        following: Any = handover.following(layer)
        patch = None if following is None else patches_of(following).get("forward")
        if not isinstance(patch, QuantizingPatch) or next_norm(layer) is None:
            return super().add_last(layer, a, b)
        assert patch.found is not None
        name = patch.found.first_norm
        fitted = patch.fit(following, name, a, b) if name in patch.readers else None
        if fitted is None:
            return super().add_last(layer, a, b)
        with torch.inference_mode(False), torch.no_grad():  # so that a change in place shows
            codes, total = _add_and_quantize(fitted, a, b)
        handover.leave(following, total, codes)
        return total

    def fit(self, layer: nn.Module, name: str, x: Any, *added: Any) -> Fitted | None:
        """None if the norm's result has to be a tensor. Only its readers' causes are noted here."""
        norm: Any = layer._modules.get(name)
        patch = patch_of(norm)
        if patch is None or not runs_only_our_forward(norm) or why_watched():
            return None
        if not isinstance(x, Tensor) or not all(are_alike(x, each) for each in added):
            return None
        fitted = patch.fit(norm, x)
        if isinstance(fitted, str) or not _can_quantize(fitted) or x.dim() < 2:
            return None
        if dtype_in_gemms(x) != x.dtype or any_requires_grad(x, *added, fitted.weight):
            return None
        if fitted.weight is not None and fitted.weight.device != x.device:
            return None
        cause = why_needs_tensor(layer, self.readers[name])
        if cause is None and forbids_compiling():
            uses = [_use(fitted, x.dtype, bool(added)), *forms.of_linear(x.dtype)]
            cause = why_not_prebuilt(x.device, uses)
        if cause is not None:
            self.fall_back(cause, f"each layer that reads its {name} quantizes for itself")
        return fitted if cause is None else None

    def uses(self, layer: nn.Module, plan: Expected) -> list[Use]:
        found = super().uses(layer, plan)
        for norm in map(layer._modules.get, self.readers):
            if norm is not None and (patch := patch_of(norm)) is not None:
                found += [
                    _use(fitted, dtype, adds)
                    for dtype, fitted in patch.expected(norm, plan)
                    for adds in (False, True)
                    if _can_quantize(fitted) and dtype == plan.dtypes[-1]
                ]
        return found


def _can_quantize(fitted: Fitted) -> bool:
    return fitted.normalizing.can_join and not fitted.normalizing.centers


def _add_and_quantize(fitted: Fitted, a: Tensor, b: Tensor) -> tuple[Any, Tensor]:
    codes, total = add_rms_norm_quantize(a, b, beside(a, fitted.weight), **_keywords(fitted))
    return QuantizedInput(codes, a.dtype), total


def _keywords(fitted: Fitted) -> dict[str, Any]:
    by = fitted.normalizing
    return {
        "eps": by.eps,
        "format": _FORMAT,
        "weight_offset": 0.0 if fitted.weight is None else by.weight_offset,
        "round_before_weight": by.round_before_weight,
    }


def _use(fitted: Fitted, dtype: torch.dtype, adds: bool) -> Use:
    weight = None if fitted.weight is None else fitted.weight.dtype
    ((form, options),) = fitted.normalizing.uses(dtype, weight, backward=False, adds=adds)
    return Use(f"{form.removesuffix('fwd')}{_FORMAT}_fwd", options)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None unless it has residual additions, and FP8 layers somewhere inside."""
    inside = (context.patch_of(each) for child in module.children() for each in child.modules())
    has_fp8 = any(isinstance(each, TakesCodes) for each in inside)
    plan = residual.recognize(module, context) if has_fp8 else None
    if plan is None:
        return None
    joining: Any = plan.patches[0][1]
    cls, readers = joining.cls, {}
    for name in joining.found.norms:
        norm: Any = context.patch_of(module._modules[name])
        fits = norm.anatomy.by_dtypes.values()
        found = readers_of(module, reads_of_result(cls, cls.forward, name), context)
        if found is not None and not any(each.centers for each in fits):
            readers[name] = found
    if not readers:
        return plan
    hows = [
        f"{name} quantizes for {', '.join(layer for each in found for layer in each.layers())}"
        for name, found in readers.items()
    ]
    patch = QuantizingPatch(cls, joining.settings[0], readers)
    return replace(plan, how="; ".join([plan.how, *hows]), patches=((module, patch),))
