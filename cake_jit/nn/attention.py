"""Puts `rope` into attention, or `norm_rope` where the norms of Q and K come just before it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cake_jit.errors import Refusal
from cake_jit.families.rms_norm.call import dtype_of
from cake_jit.families.rope import op
from cake_jit.families.rope.plan import MAX_WIDTH, NormSettings, Settings, rotation_options
from cake_jit.nn.base import Expected, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.norm_patch import Fitted, NormPatch, fit_to_join, patch_of
from cake_jit.nn.normalizing import beside
from cake_jit.nn.plain import why_not_beside, why_not_plain
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.repeats import Prepared, repeat
from cake_jit.nn.rewrite import (
    RewrittenPatch,
    Source,
    names_used,
    owner_of_forward,
)
from cake_jit.nn.rope_sites import Site, replace_calls, rope_parameters
from cake_jit.nn.rotating import Rotating
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.routing.usage import Use

_APART, _OWN = "its norms and its rotation run apart", "its own rotation runs"


class AttentionPatch(RewrittenPatch):
    found: list[Site] | None

    @staticmethod
    def edit(source: Source, norms: frozenset[str], functions: object) -> list[Site] | None:
        return replace_calls(source, norms) or None

    def rotate(self, attention: nn.Module, index: int, function: Any, *args: Any) -> Any:
        """`function` is what the site's name means now, and `args` are its tensors."""
        assert self.found is not None
        site = self.found[index]
        if function is site.function and not is_dynamo_compiling():
            norms = [attention._modules.get(each.name) for each in site.norms]
            if results := repeat(_prepare_rotation, site, norms, args):
                return site.returned(results)
        heads, angles = args[: site.tensors], args[site.tensors :]
        cause = "its function for RoPE was exchanged" if function is not site.function else None
        found = cause or _cos_and_sin(heads, angles, site.rotating)
        if site.norms:
            if not isinstance(found, str):
                results = self._normalize_and_rotate(attention, site, heads, *found)
                if results is not None:
                    return site.returned(results)
            heads = tuple([n.call(attention, x) for n, x in zip(site.norms, heads, strict=True)])
            found = cause or _cos_and_sin(heads, angles, site.rotating)
        rotated = found if isinstance(found, str) else _rotate(site.rotating, heads, *found)
        if not isinstance(rotated, str):
            return site.returned(rotated)
        if not getattr(heads[0], "is_meta", False):
            self.fall_back(rotated, _OWN)
        return function(*heads, *angles, **site.keywords)

    def uses(self, attention: nn.Module, plan: Expected) -> list[Use]:
        """The angles' dtype shows only at a call, so both that the kernel takes are there."""
        found: list[Use] = []
        for site in self.found or ():
            norm = attention._modules.get(site.norms[0].name) if site.norms else None
            patch = patch_of(norm)
            fitted = dict(patch.expected(norm, plan)) if norm is not None and patch else {}
            for dtype in plan.dtypes:
                joined = fitted.get(dtype)
                if joined is not None and not _can_join(joined):
                    dtype, joined = torch.float32 if joined.normalizing.widens else dtype, None
                for angles in dict.fromkeys([dtype, torch.float32]):
                    found += _uses(site.rotating, dtype, angles, joined, plan.backward)
        return found

    def _normalize_and_rotate(
        self, attention: nn.Module, site: Site, heads: Sequence[Tensor], cos: Tensor, sin: Tensor
    ) -> list[Tensor] | None:
        """None if the norms have to be called."""
        x, rotating, fitted = heads[0], site.rotating, []
        for norm, each in zip(site.norms, heads, strict=True):
            found = fit_to_join(getattr(attention, norm.name), each, self, _APART)
            if found is None or not _can_join(found) or (norm.is_transposed and each.dim() < 4):
                return None
            fitted.append(found)
        if not _are_alike(fitted[0], fitted[-1]) or (x.dtype, cos.dtype) in rotating.widened:
            return None
        if cause := _why_not_built(rotating, heads, cos, fitted):
            self.fall_back(cause, _APART)
            return None
        weights = _pair([beside(x, each.weight) for each in fitted])
        settings = _norm_settings(rotating, x, fitted[0])

        def rotate(heads: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
            angles = beside(x, cos), beside(x, sin), None
            return op.NORM_ROPE(*_pair(heads), *angles, *weights, settings)[: len(heads)]

        return rotating.apply(heads, cos, sin, rotate)


def _rotate(
    rotating: Rotating, heads: Sequence[Tensor], cos: Tensor, sin: Tensor
) -> list[Tensor] | str:
    """The results, or why there are none."""
    if (heads[0].dtype, cos.dtype) in rotating.widened:
        heads = [each.float() for each in heads]
    x = heads[0]
    if cause := _why_not_built(rotating, heads, cos, ()):
        return cause

    def rotate(heads: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        angles = beside(x, cos), beside(x, sin), None
        return op.ROPE(*_pair(heads), *angles, _settings(rotating, x))[: len(heads)]

    return rotating.apply(heads, cos, sin, rotate)


def _prepare_rotation(
    site: Site, norms: Sequence[Fitted], tensors: Sequence[Tensor]
) -> Prepared | None:
    """For Q and K that the kernel takes whole, with angles that need no cast."""
    rotating, (q, k, *angles) = site.rotating, tensors
    if site.tensors != 2 or not rotating.keeps_columns:
        return None
    found = _cos_and_sin((q, k), angles, rotating)
    if isinstance(found, str) or (q.dtype, found[0].dtype) in rotating.widened:
        return None
    if _why_not_built(rotating, (q, k), found[0], norms):
        return None
    if not norms:
        run = op.ROPE.prepare(q, k, *found, None, _settings(rotating, q))
    elif q.dim() == 4 and all(map(_can_join, norms)) and _are_alike(*norms):
        weights, settings = [each.weight for each in norms], _norm_settings(rotating, q, norms[0])
        run = op.NORM_ROPE.prepare(q, k, *found, None, *weights, settings)
    else:
        return None
    count = len(angles)

    def rotate(q: Tensor, k: Tensor, *rest: Any) -> Sequence[Tensor]:
        cos_and_sin: Any = rotating.cos_and_sin(q, rest[:count])
        return run(q, k, *cos_and_sin, None, *rest[count::2])  # the norms have no biases

    return rotate


def _why_not_built(
    rotating: Rotating, heads: Sequence[Tensor], cos: Tensor, norms: Sequence[Fitted]
) -> str | None:
    if not forbids_compiling():
        return None
    x, backward = heads[0], any_requires_grad(*heads, *[each.weight for each in norms])
    uses = _uses(rotating, x.dtype, cos.dtype, norms[0] if norms else None, backward)
    return why_not_prebuilt(x.device, uses)


def _norm_settings(rotating: Rotating, x: Tensor, norm: Fitted) -> NormSettings:
    by = norm.normalizing
    return NormSettings(*_settings(rotating, x), by.eps, by.weight_offset, by.round_before_weight)


def _settings(rotating: Rotating, x: Tensor) -> Settings:
    """Results lie as the projections' did. Otherwise attention's own result would need a copy."""
    interleaved, per_column, _ = rotating.settings
    return Settings(interleaved, per_column, x.dim() == 4 and x.stride(1) < x.stride(2))


def _pair(values: Sequence[Tensor | None]) -> tuple[Tensor | None, Tensor | None]:
    return values[0], values[1] if len(values) == 2 else None


def _are_alike(q: Fitted, k: Fitted) -> bool:
    """Field by field, since Dynamo cannot compare dataclasses that hold symbolic floats."""
    ours, theirs = q.normalizing, k.normalizing
    return (
        ours.eps == theirs.eps
        and ours.weight_offset == theirs.weight_offset
        and ours.round_before_weight == theirs.round_before_weight
        and dtype_of(q.weight) == dtype_of(k.weight)
    )


def _can_join(norm: Fitted) -> bool:
    return norm.normalizing.can_join and not norm.normalizing.centers


def _uses(
    rotating: Rotating, dtype: torch.dtype, angles: torch.dtype, norm: Fitted | None, backward: bool
) -> list[Use]:
    if (dtype, angles) in rotating.widened:
        dtype, norm = torch.float32, None
    options = rotation_options(dtype, angles if dtype.itemsize == 2 else dtype, rotating.settings)
    if norm is not None:
        options |= norm.normalizing.uses(dtype, dtype_of(norm.weight), backward=False)[0].options
    passes = ("fwd", "bwd") if backward else ("fwd",)
    return [
        Use(f"rope.{each}" if norm is None else f"rope.norm_{each}", options) for each in passes
    ]


def _cos_and_sin(
    heads: Sequence[Any], angles: Sequence[Any], rotating: Rotating
) -> tuple[Tensor, Tensor] | str:
    """As the kernel takes them, or why it cannot run."""
    if cause := _why_no_rope(heads, angles, rotating):
        return cause
    found = rotating.cos_and_sin(heads[0], angles)
    if found is None or not _broadcasts(found[0], heads):
        return "its angles have an unexpected shape"
    return found


def _why_no_rope(heads: Sequence[Any], angles: Sequence[Any], rotating: Rotating) -> str | None:
    if not all(isinstance(each, Tensor) for each in (*heads, *angles)):
        return "its rotation is given something other than tensors"
    q, k, cos, sin = heads[0], heads[-1], angles[0], angles[-1]
    if rotating.angles == "complex":
        if cos.dtype != torch.complex64:
            return f"its angles are {cos.dtype}"
        cos = sin = cos.real
    cause = why_not_plain(q, "query") or why_not_beside(k, "key")
    cause = cause or why_not_beside(cos, "cos") or why_not_beside(sin, "sin")
    if cause is not None:
        return cause
    if any_requires_grad(cos, sin):
        return "its angles require grad"
    if q.dtype != k.dtype or cos.dtype != sin.dtype or cos.shape != sin.shape:
        return "its query and key, or its cos and sin, are not alike"
    differing = [(a, b) for a, b in zip(q.shape, k.shape, strict=False) if a != b]
    if q.dim() != k.dim() or q.dim() == 0 or q.shape[-1] != k.shape[-1] or len(differing) > 1:
        return "its query and key differ in more than their heads"
    return "its heads are too wide" if q.shape[-1] > MAX_WIDTH else None


def _broadcasts(cos: Tensor, heads: Sequence[Tensor]) -> bool:
    pairs = [pair for x in heads for pair in zip(cos.shape[:-1], x.shape, strict=False)]
    return all(own == 1 or own == size for own, size in pairs)


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if its `forward` calls no function that takes `cos` and `sin`, or complex angles."""
    names = names_used(module)
    known = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
    functions = [known[name] for name in names if name in known and rope_parameters(known[name])]
    if not functions:
        return None
    norms = frozenset(context.children_with(module, NormPatch))
    patch = AttentionPatch(owner_of_forward(module), norms, tuple(map(id, functions)))
    if patch.found is None:
        raise Refusal("it does not assign the result of its rotation")
    hows = (f"norm_{site.rotating}" if site.norms else str(site.rotating) for site in patch.found)
    return Plan("; ".join(dict.fromkeys(hows)), ((module, patch),))
