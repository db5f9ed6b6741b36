"""Recognizes Llama 4's block of experts, where a score multiplies an expert's input.

Its own code gives every token to every expert, as zeros where it was not chosen.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.moe_route import reference
from cake_jit.families.moe_route.op import moe_route
from cake_jit.nn.base import Expected, LeafPatch, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.experts import dropped_settings
from cake_jit.nn.isolation import isolated
from cake_jit.nn.plain import Bypassed, has_plain_weights, is_hooked
from cake_jit.nn.probe import expect_one_argument, expect_own, settings_of, stand_in
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.routers import expect_few_enough, route_uses
from cake_jit.nn.stacks import Stacked, why_waits
from cake_jit.nn.ungated import fit_activation
from cake_jit.routing.usage import Use

_CHILDREN = {"experts", "router", "shared_expert"}


class BlockPatch(LeafPatch):
    def __init__(self, module: Any, stacked: Stacked) -> None:
        super().__init__(module)
        self.stacked, self.router_type = stacked, type(module.router)
        self.bypassed = Bypassed(module, called=("router", "shared_expert"))

    def run(self, module: Any, x: Tensor) -> Any:
        cause = self.bypassed.why_changed(module) or self.stacked.why_not(module.experts, x)
        if cause is None and not torch.is_grad_enabled():
            cause = why_waits(x)
        router = module.router
        is_plain = type(router) is self.router_type and not is_hooked(router)
        cause, is_plain = as_in_forward(module, (cause, is_plain and has_plain_weights(router)))
        if cause is not None:
            return self.run_original(module, x, cause)
        return _block(module, x, moe_route if is_plain else None, self.stacked.run)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        dtype = plan.dtypes[-1]
        return self.stacked.uses(dtype, plan.backward) + route_uses(dtype, plan.backward)


def _block(module: Any, x: Tensor, route: Any, run_experts: Any) -> tuple[Tensor, Tensor]:
    """With no `route`, the router is called. Each choice goes on as a token of its own."""
    x, router = x.flatten(0, -2), module.router
    top_k = getattr(router, "top_k", module.top_k)  # an adapter around the router has none
    if route is None:
        scores, logits = router(x)
        scores, ids = scores.topk(top_k)
    else:
        logits = F.linear(x, router.weight, router.bias)
        scores, ids = route(logits, top_k, scoring="sigmoid", renormalize=False)
    inputs = (x[:, None] * scores.to(logits.dtype)[..., None]).flatten(0, 1)
    ids = ids.reshape(-1, 1)
    routed = run_experts(module.experts, inputs, ids, torch.ones_like(ids, dtype=torch.float32))
    routed = routed if top_k == 1 else routed.unflatten(0, (-1, top_k)).sum(1)
    shared = module.shared_expert(x)
    return (shared + routed).to(shared.dtype), logits


def _has_the_parts(module: nn.Module, context: Context) -> bool:
    if module._modules.keys() != _CHILDREN:
        return False
    stacks = context.shapes.of(module.get_submodule("experts"))
    return list(stacks) == ["gate_up_proj", "down_proj"] and isinstance(module.router, nn.Linear)


def recognize(module: Any, context: Context) -> Plan | None:
    if not _has_the_parts(module, context):
        return None
    for each in (module, module.experts, module.router):
        expect_own(each, "forward")
    expect_one_argument(module)
    experts, hidden = context.shapes.of(module.router)["weight"]
    expect_few_enough(experts)
    if module.experts._modules.keys() != {"act_fn"}:
        raise Refusal("its experts have no act_fn, or more than that")
    gating = fit_activation(module.experts.act_fn, context)
    gating = replace(gating, match_eager=context.options.match_eager)
    stacked = Stacked(
        gating, True, True, False, Bypassed(module.experts), context.options.precision
    )
    key = type(module), str(gating), *map(settings_of, (module, module.router, module.experts))
    if key not in context.fits:
        _confirm(module, stacked, experts, hidden)
        context.fits[key] = stacked
    how, dropped = dropped_settings(f"{stacked}, and moe_route", context, takes_fp8=True)
    return Plan(how, ((module, BlockPatch(module, stacked)),), dropped, covers="experts")


def _confirm(module: Any, stacked: Stacked, experts: int, hidden: int) -> None:
    """On narrow experts. The router rounds its scores to FP32."""
    generator, width = torch.Generator().manual_seed(0), 2

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64).mul(shape[-2] ** -0.5)

    x = normal(2, 4, hidden) * torch.logspace(-1, 1, 4, dtype=torch.float64)[:, None]
    stacks = {"gate_up_proj": normal(experts, hidden, 2 * width)}
    stacks["down_proj"] = normal(experts, width, hidden)
    for training in (True, False):
        parts = {
            "router": stand_in(module.router, training, weight=normal(hidden, experts).T),
            "experts": stand_in(module.experts, training, **stacks),
            "shared_expert": torch.sin,
        }
        double = stand_in(module, training, **parts)
        with isolated(double):
            expected = _block(double, x, reference.moe_route, stacked.in_pytorch)
            pairs = zip(double.forward(x), expected, strict=True)
            if not all(torch.allclose(*each, atol=1e-5) for each in pairs):
                raise Refusal("its block of experts computes something else")
