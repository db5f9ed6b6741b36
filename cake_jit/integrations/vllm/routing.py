"""The choice of experts, for routers that take the best of a softmax or a sigmoid."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from cake_jit.errors import Refusal
from cake_jit.families.moe_route import op
from cake_jit.integrations.vllm.host import (
    Change,
    Host,
    expect_class,
    expect_parameters,
    is_moe,
    override,
)
from cake_jit.integrations.vllm.parts import routing_forms

is_candidate = is_moe


def plan(module: Any, host: Host) -> Change:
    router = module.router
    expect_class(router, FusedTopKRouter)
    expect_parameters(FusedTopKRouter._compute_routing, _compute_routing)
    if router.scoring_func not in op.SCORINGS or router.global_num_experts > op.MAX_EXPERTS:
        raise Refusal(f"it scores {router.global_num_experts} experts by {router.scoring_func}")
    return Change(
        routing_forms(host.dtype), [lambda: override(router, "_compute_routing", _compute_routing)]
    )


def _compute_routing(
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The caller converts the ids to `indices_type`."""
    settings = op.Settings(self.top_k, self.scoring_func, bool(self.renormalize))
    padding = get_moe_padding_mask(router_logits.shape[0])
    weights, ids = op.PADDED(router_logits, None, padding, settings)
    return weights, ids
