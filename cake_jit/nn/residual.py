"""Joins a layer's residual additions to its norms, in forward and in backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.nn import handover
from cake_jit.nn.base import Expected, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.handover import StackPatch
from cake_jit.nn.install import patches_of
from cake_jit.nn.norm_patch import Fitted, NormPatch, fit_to_join, patch_of, runs_only_our_forward
from cake_jit.nn.plain import why_watched
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.repeats import Prepared, repeat
from cake_jit.nn.residual_sites import Joins, has_additions, replace_additions
from cake_jit.nn.rewrite import (
    RewrittenPatch,
    Source,
    names_used,
    owner_of_forward,
)
from cake_jit.routing.usage import Use

_APART = "its norm and its addition run apart"


class ResidualPatch(RewrittenPatch):
    """Each of its methods gives what the statements that it stands for would."""

    found: Joins | None

    @staticmethod
    def edit(source: Source, norms: frozenset[str]) -> Joins | None:
        return replace_additions(source, norms)

    def add_and_norm(self, norm: nn.Module, a: Any, b: Any) -> tuple[Any, Any]:
        """`norm(a + b)` and `a + b`."""
        if results := _repeat_addition(norm, a, b):
            return results
        if not are_alike(a, b):
            return self.fork(norm, a + b)
        fitted = fit_to_join(norm, a, self, _APART)
        if fitted is not None and self._is_built(fitted, a, b):
            return fitted.normalizing.added(a, b, fitted.weight, fitted.bias)
        total = a + b
        return norm(total), total

    def fork(self, norm: nn.Module, x: Any) -> tuple[Any, Any]:
        """`norm(x)` and `x`."""
        if (handed := handover.take(norm, x)) is not None:
            return handed, x
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            fitted = fit_to_join(norm, x, self, _APART)
            if fitted is not None and self._is_built(fitted, x):
                return fitted.normalizing.forked(x, fitted.weight, fitted.bias)
        return norm(x), x

    def add_last(self, layer: nn.Module, a: Any, b: Any) -> Any:
        """`a + b`. If all is plain up to the next norm, that is computed too, and left for it."""
        norm = next_norm(layer)
        if norm is None:
            return a + b
        if torch.is_inference_mode_enabled():  # whose tensors would not show a change in place
            with torch.inference_mode(False), torch.no_grad():
                results = self._add_ahead(norm, a, b)
        else:
            results = self._add_ahead(norm, a, b)
        if results is None:
            return a + b
        result, total = results
        handover.leave(norm, total, result)
        return total

    def uses(self, layer: nn.Module, plan: Expected) -> list[Use]:
        names = () if self.found is None else (*self.found.norms, self.found.first_norm)
        return [use for name in names for use in _joined_uses(layer, name, plan)]

    def _add_ahead(self, norm: nn.Module, a: Any, b: Any) -> tuple[Tensor, Tensor] | None:
        """As `add_and_norm`, for a norm that need not be the next to run. None if it cannot."""
        if results := _repeat_addition(norm, a, b):
            return results
        patch = patch_of(norm)
        if patch is None or not are_alike(a, b):
            return None
        fitted = patch.fit(norm, a)
        if isinstance(fitted, str) or not fitted.normalizing.can_join:
            return None
        if fitted.weight is not None and fitted.weight.device != a.device:
            return None
        if not self._is_built(fitted, a, b):
            return None
        return fitted.normalizing.added(a, b, fitted.weight, fitted.bias)

    def _is_built(self, fitted: Fitted, x: Tensor, *others: Tensor) -> bool:
        if not forbids_compiling():
            return True
        uses = fitted.uses(x, *others, adds=True)
        if not others:  # a fork's forward adds nothing
            uses = [fitted.uses(x)[0], *uses[1:]]
        if cause := why_not_prebuilt(x.device, uses):
            self.fall_back(cause, _APART)
        return cause is None


class JoiningStackPatch(StackPatch):
    def uses(self, model: nn.Module, plan: Expected) -> list[Use]:
        return _joined_uses(model, self.last_norm, plan)


def _joined_uses(parent: nn.Module, name: str | None, plan: Expected) -> list[Use]:
    norm = parent._modules.get(name or "")
    patch = patch_of(norm)
    return [] if norm is None or patch is None else patch.uses(norm, plan, adds=True)


def _repeat_addition(norm: nn.Module, a: Any, b: Any) -> tuple[Tensor, Tensor] | None:
    results: tuple[Tensor, Tensor] | None = repeat(_prepare_addition, None, (norm,), (a, b))
    return results


def _prepare_addition(_: None, norms: Sequence[Fitted], terms: Sequence[Tensor]) -> Prepared | None:
    (norm,), (a, b) = norms, terms
    if forbids_compiling() and why_not_prebuilt(a.device, norm.uses(a, b, adds=True)):
        return None
    return norm.normalizing.prepare_added(a, b, norm.weight, norm.bias)


def are_alike(a: Any, b: Any) -> bool:
    """Fitting the norm to one then fits it to both."""
    if type(a) is not type(b) or not isinstance(a, Tensor) or a.is_nested or b.is_nested:
        return False
    return bool(a.shape == b.shape and a.dtype == b.dtype and a.device == b.device)


def next_norm(layer: nn.Module) -> nn.Module | None:
    """Unless some hook or wrapper lies between the two, as those of FSDP and offloading do."""
    following = handover.following(layer)
    if (
        following is None
        or why_watched()
        or not all(map(runs_only_our_forward, (layer, following)))
    ):
        return None
    patch = patches_of(following).get("forward")
    if not isinstance(patch, ResidualPatch):
        return following
    if following._compiled_call_impl is not None or patch.found is None:
        return None
    norm = following._modules.get(patch.found.first_norm or "")
    return norm if norm is not None and runs_only_our_forward(norm) else None


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if its `forward` adds nothing beside a patched norm."""
    norms = frozenset(context.children_with(module, NormPatch)).intersection(names_used(module))
    if not norms or not has_additions(module):
        return None
    patch = ResidualPatch(owner_of_forward(module), norms)
    if patch.found is None:
        return None
    joined = [*patch.found.norms, *(["the next norm"] if patch.found.hands_on else [])]
    return Plan(f"residual additions join {', '.join(joined)}", ((module, patch),))


def recognize_stack(module: nn.Module, context: Context) -> Plan | None:
    """None unless it holds a list of layers that end with an addition."""
    names = list(module._modules)
    for i, (name, layers) in enumerate(module._modules.items()):
        if isinstance(layers, nn.ModuleList | nn.Sequential) and any(
            _hands_on(context.patch_of(each)) for each in layers
        ):
            norms = context.children_with(module, NormPatch)
            last_norm = next((each for each in names[i + 1 :] if each in norms), None)
            patch = JoiningStackPatch(name, last_norm)
            return Plan(f"hands norms on between its {name}", ((module, patch),))
    return None


def _hands_on(patch: object) -> bool:
    return isinstance(patch, ResidualPatch) and patch.found is not None and patch.found.hands_on
