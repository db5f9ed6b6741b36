"""Recognizes a router: a linear layer, and then a choice of experts that `moe_route` makes."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.moe_route import reference
from cake_jit.families.moe_route.op import MAX_EXPERTS, SCORINGS, Settings, moe_route
from cake_jit.nn.base import Expected, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import parameter, why_not_beside, why_not_plain
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.probe import expect_one_argument, expect_own, settings_of, stand_in
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use

_CHOICE_BIAS = "e_score_correction_bias"
_TOKENS = 64


@dataclass(frozen=True)
class Routing:
    """A router that returns its logits, the weights and the ids."""

    settings: Settings
    tensors: tuple[str, ...]  # of "weight", "bias" and _CHOICE_BIAS
    widens: bool = False  # its linear layer works in FP32
    rounds: bool = False  # the weights have the logits' dtype
    flattens: bool = True  # it takes leading dimensions for tokens

    def __call__(self, module: nn.Module, x: Tensor, route: Any) -> tuple[Tensor, ...]:
        found = {name: parameter(module, name) for name in self.tensors}
        factors: list[Any] = [x.flatten(0, -2), found["weight"], found.get("bias")]
        if self.widens:
            factors = [each if each is None else each.float() for each in factors]
        logits = F.linear(*factors)
        weights, ids = route(logits, bias=found.get(_CHOICE_BIAS), **self.settings._asdict())
        return logits, weights.to(logits.dtype) if self.rounds else weights, ids.long()

    def __str__(self) -> str:
        top_k, scoring, renormalize, scale, groups, top_groups = self.settings
        words = [f"moe_route, {scoring}, top {top_k}"]
        words += [f"in {top_groups} of {groups} groups"] if top_groups < groups else []
        words += ["renormalized"] if renormalize else []
        return ", ".join(words + ([f"times {scale:g}"] if scale != 1 else []))


def expect_few_enough(experts: int) -> None:
    if experts > MAX_EXPERTS:
        raise Refusal(f"it has more than {MAX_EXPERTS} experts")


def route_uses(dtype: torch.dtype, backward: bool) -> list[Use]:
    passes = ("fwd", "bwd") if backward else ("fwd",)
    return [Use(f"moe_route.{each}", {"dtype": FLOATS[dtype]}) for each in passes]


class RouterPatch(TensorPatch):
    def __init__(self, module: nn.Module, routing: Routing) -> None:
        super().__init__(module)
        self.routing, self.settings = routing, settings_of(module)

    def run(self, module: nn.Module, x: Tensor) -> Any:
        cause = why_not_plain(x)
        for name, value in self.settings:
            if getattr(module, name, None) != value:
                cause = cause or f"its {name} was changed after patch"
        for name in self.routing.tensors:
            cause = cause or why_not_beside(parameter(module, name), name)
        if x.dim() < 2 or (x.dim() > 2 and not self.routing.flattens):
            cause = cause or "its input is not a matrix of tokens"
        if cause is None and forbids_compiling():
            dtype = self._logits_dtype(x.dtype, x.device.type)
            cause = why_not_prebuilt(x.device, route_uses(dtype, torch.is_grad_enabled()))
        if cause is not None:
            return self.run_original(module, x, cause)
        return self.routing(module, x, moe_route)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        is_wide = self.routing.widens and not plan.autocast
        return route_uses(torch.float32 if is_wide else plan.dtypes[-1], plan.backward)

    def _logits_dtype(self, dtype: torch.dtype, device: str) -> torch.dtype:
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        return torch.float32 if self.routing.widens else dtype


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None unless the module has a matrix and a `top_k`, and stands beside a stack of experts."""
    shape, parent = context.shapes.of(module).get("weight", ()), context.parents.get(module)
    if len(shape) != 2 or parent is None or not isinstance(vars(module).get("top_k"), int):
        return None
    beside = [context.shapes.of(each).get("down_proj", ()) for each in parent.children()]
    if isinstance(module, nn.Linear) or all(len(each) != 3 for each in beside):
        return None
    expect_own(module, "forward")
    expect_one_argument(module)
    expect_few_enough(shape[0])
    key = type(module), shape, settings_of(module)
    if key not in context.fits:
        context.fits[key] = _fit(module, *shape)
    return Plan(str(context.fits[key]), ((module, RouterPatch(module, context.fits[key])),))


def _fit(module: nn.Module, experts: int, hidden: int) -> Routing:
    generator = torch.Generator().manual_seed(0)
    spreads = {"weight": 2 * hidden**-0.5, "bias": 1.0, _CHOICE_BIAS: 0.1}
    tensors = {
        name: torch.randn((experts, hidden) if name == "weight" else experts, generator=generator)
        * spread
        for name, spread in spreads.items()
        if name == "weight" or isinstance(getattr(module, name, None), Tensor)
    }
    x = (
        torch.randn(_TOKENS, hidden, generator=generator)
        * torch.logspace(-1, 0.3, _TOKENS)[:, None]
    )

    def probe(x: Tensor, training: bool = True) -> Any:
        double = stand_in(module, training, **{n: t.to(x.dtype) for n, t in tensors.items()})
        with isolated(double):
            results = double.forward(x)
        if not isinstance(results, tuple) or list(map(torch.is_tensor, results)) != [True] * 3:
            raise Refusal("it does not return logits, weights and ids")
        return results

    double, observed = stand_in(module, True, **tensors), [probe(x), probe(x, training=False)]
    for settings in _candidates(module, experts):
        routing = Routing(settings, tuple(tensors))
        expected = routing(double, x, reference.moe_route)
        if all(_agree(each, expected) for each in observed):
            logits, weights, _ = probe(x.bfloat16())
            widens, rounds = logits.dtype == torch.float32, weights.dtype == torch.bfloat16
            try:
                flattens = _agree(probe(x.unflatten(0, (2, -1))), expected)
            except Refusal:
                flattens = False
            return replace(routing, widens=widens, rounds=rounds, flattens=flattens)
    raise Refusal("its choice of experts is none that moe_route makes")


def _candidates(module: Any, experts: int) -> list[Settings]:
    top_k, scale = module.top_k, getattr(module, "routed_scaling_factor", None) or 1.0
    groups = getattr(module, "num_group", None) or getattr(module, "n_group", None) or 1
    groupings = [(groups, getattr(module, "topk_group", None) or groups), (1, 1)]
    return [
        Settings(top_k, scoring, renormalize, float(scale), count, top)
        for (count, top), scoring, renormalize in itertools.product(
            groupings, SCORINGS, (True, False)
        )
        if experts % count == 0 and top <= count and 1 <= top_k <= experts // count * top
    ]


def _agree(found: Any, expected: Any) -> bool:
    """The choices may come in any order."""
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return False
    ours, theirs = (
        torch.zeros_like(logits).scatter(1, ids, weights)
        for logits, weights, ids in (found, expected)
    )
    same_logits = torch.allclose(found[0], expected[0], atol=1e-5)
    return same_logits and torch.allclose(ours, theirs, rtol=1e-4, atol=1e-9)
