"""Runs a recognized norm: by itself, or for a module around it that fuses it with more."""

from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cake_jit.families.rms_norm.call import dtype_of
from cake_jit.nn import handover, install, sharding
from cake_jit.nn.base import Expected, Patch, TensorPatch
from cake_jit.nn.normalizing import Normalizing, beside, why_no_norm
from cake_jit.nn.plain import device_type, has_hooks, parameter, why_not_plain, why_watched
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.routing.usage import Use

# By the dtypes of the input and of the weight: only those in which the kernel gives the same.
Fits = dict[tuple[torch.dtype, torch.dtype | None], Normalizing]


def autocast_widens(op: str) -> tuple[str, ...]:
    """The kinds of device on which this torch's autocast runs an op of ATen in FP32."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(k for k in ("cpu", "cuda") if has_kernel(f"aten::{op}", f"Autocast{k.upper()}"))


_WIDENS_RMS_NORM = autocast_widens("rms_norm")


@dataclass(frozen=True)
class Anatomy:
    weight: str | None
    width: int | None  # None if it takes any
    by_dtypes: Fits
    is_autocast: bool  # it calls `F.rms_norm`
    under_autocast: Fits | None = None
    bias: str | None = None
    by_autocast: dict[str, Fits] | None = None  # by kind of device, in place of the two above

    def fits(self, device_type: str, dtype: torch.dtype, autocast: bool) -> Fits:
        if autocast and self.by_autocast is not None:
            return self.by_autocast[device_type]
        widens = self.is_autocast and device_type in _WIDENS_RMS_NORM and dtype != torch.float32
        return (self.under_autocast or {}) if autocast and widens else self.by_dtypes


class Fitted(NamedTuple):
    """A norm that the kernels can run on some input."""

    normalizing: Normalizing
    weight: Tensor | None
    bias: Tensor | None

    def uses(self, x: Tensor, *others: Tensor, gate: bool = False, adds: bool = False) -> list[Use]:
        tensors = (x, *others, self.weight, self.bias)
        backward = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in tensors
        )
        weight = None if self.weight is None else self.weight.dtype
        has_bias = self.bias is not None
        return self.normalizing.uses(x.dtype, weight, backward, bias=has_bias, gate=gate, adds=adds)


class _Norm(Patch):
    anatomy: Anatomy

    def fit(self, module: nn.Module, x: Tensor) -> Fitted | str:
        """Or why the module's own code has to run."""
        anatomy = self.anatomy
        weight, bias = self._vectors(module)
        if cause := why_no_norm(x, weight, bias):
            return cause
        if anatomy.width is not None and anatomy.width != x.shape[-1]:
            return "its input is not as wide as its weight"
        kind, weight_dtype = device_type(x), None if weight is None else weight.dtype
        fits = anatomy.fits(kind, x.dtype, torch.is_autocast_enabled(kind))
        normalizing = fits.get((x.dtype, weight_dtype))
        if normalizing is None:
            return f"it rounds a {x.dtype} input, with a weight of {weight_dtype}, in its own way"
        if bias is not None and bias.dtype != (weight_dtype or x.dtype):
            return "its weight and its bias differ in dtype"
        return Fitted(normalizing, weight, bias)

    def expected(self, module: nn.Module, plan: Expected) -> list[tuple[torch.dtype, Fitted]]:
        """Each dtype of input that it may be given, with how it would run."""
        weight, bias = self._vectors(module)
        weight_dtype, found = None if weight is None else weight.dtype, []
        for dtype in plan.dtypes:
            fits = self.anatomy.fits(
                "cpu" if plan.device.type == "cpu" else "cuda", dtype, plan.autocast
            )
            if normalizing := fits.get((dtype, weight_dtype)):
                found.append((dtype, Fitted(normalizing, weight, bias)))
        return found

    def uses(self, module: nn.Module, plan: Expected, **kind: bool) -> list[Use]:
        return [
            use
            for dtype, (normalizing, weight, bias) in self.expected(module, plan)
            if normalizing.can_join or not kind.get("adds")
            for use in normalizing.uses(
                dtype, dtype_of(weight), plan.backward, bias=bias is not None, **kind
            )
        ]

    def _vectors(self, module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = self.anatomy.weight, self.anatomy.bias
        return (
            None if weight is None else parameter(module, weight),
            None if bias is None else parameter(module, bias),
        )


class NormPatch(_Norm, TensorPatch):
    def __init__(self, module: nn.Module, anatomy: Anatomy) -> None:
        super().__init__(module)
        self.anatomy = anatomy

    def run(self, module: nn.Module, x: Tensor) -> Any:
        if (handed := handover.take(module, x)) is not None:
            return handed
        fitted = self.fit(module, x)
        if isinstance(fitted, str):
            return self.run_original(module, x, fitted)
        # The first release had only the plain RMSNorm, which older caches therefore hold.
        is_new = self.anatomy.by_autocast is not None
        if is_new and forbids_compiling() and (cause := why_not_prebuilt(x.device, fitted.uses(x))):
            return self.run_original(module, x, cause)
        return fitted.normalizing(x, fitted.weight, fitted.bias)


class GatedNormPatch(_Norm):
    def __init__(self, anatomy: Anatomy, keywords: list[str], gate_is_optional: bool) -> None:
        super().__init__()
        self.anatomy, self.keywords, self.gate_is_optional = anatomy, keywords, gate_is_optional

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.keywords, args, strict=False)) | kwargs
        x, gate = given.get(self.keywords[0]), given.get(self.keywords[1])
        is_usual = len(given) == len(args) + len(kwargs) and given.keys() <= set(self.keywords)
        has_gate = isinstance(gate, Tensor)
        if (
            is_usual
            and isinstance(x, Tensor)
            and (has_gate or (gate is None and self.gate_is_optional))
        ):
            fitted = self._fit_with_gate(module, x, gate)
            if not isinstance(fitted, str):
                return fitted.normalizing(x, fitted.weight, None, beside(x, gate))
            if not x.is_meta:
                self.fall_back(fitted)
        return self.original(module, *args, **kwargs)

    def uses(self, module: nn.Module, plan: Expected, **kind: bool) -> list[Use]:
        ungated = super().uses(module, plan) if self.gate_is_optional else []
        wide = plan._replace(dtypes=(*plan.dtypes, torch.float32))  # as PyTorch's scans return it
        return super().uses(module, wide, gate=True) + ungated

    def _fit_with_gate(self, module: nn.Module, x: Tensor, gate: Tensor | None) -> Fitted | str:
        fitted = self.fit(module, x)
        if isinstance(fitted, str):
            return fitted
        if gate is not None:
            if gate.shape != x.shape or x.dtype not in (gate.dtype, torch.float32):
                return "its gate and its input differ in dtype or shape"
            if cause := why_not_plain(gate, "gate"):
                return cause
        if not forbids_compiling():
            return fitted
        uses = fitted.uses(x) if gate is None else fitted.uses(x, gate, gate=True)
        return why_not_prebuilt(x.device, uses) or fitted


def patch_of(norm: nn.Module | None) -> NormPatch | None:
    patch = None if norm is None else install.patches_of(norm).get("forward")
    return patch if isinstance(patch, NormPatch) else None


def has_our_forward(module: nn.Module) -> bool:
    """With no one's wrapper around it, and no weights that ZeRO-3 gathers for the call."""
    forward = module.__dict__.get("forward")
    is_ours = isinstance(forward, MethodType) and forward.__func__.__module__ == install.__name__
    return is_ours and not sharding.is_under_zero3(module)


def runs_only_our_forward(module: nn.Module) -> bool:
    """Whether no hook, and no one's wrapper, would miss a call of the module."""
    return has_our_forward(module) and not has_hooks(module)


def fit_to_join(norm: nn.Module, x: Tensor, reporter: Patch, instead: str) -> Fitted | None:
    """How to run `norm` on `x` without calling it. None if it has to be called.

    That is a fallback if a hook is the cause. Other causes are the norm's own to report, and ZeRO-3
    gathers a norm's weight only around its call.
    """
    patch = patch_of(norm)
    if patch is None or sharding.is_under_zero3(norm):
        return None
    cause = (
        why_watched()
        if runs_only_our_forward(norm)
        else "its norm has a hook or a replaced forward"
    )
    if cause := as_in_forward(norm, cause):
        if not x.is_meta:
            reporter.fall_back(cause, instead)
        return None
    fitted = patch.fit(norm, x)
    return None if isinstance(fitted, str) or not fitted.normalizing.can_join else fitted
