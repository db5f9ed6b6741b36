"""`moe_experts` as an experts implementation of transformers. See docs/experts.md."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from cake_jit.errors import Refusal
from cake_jit.nn.context import Context
from cake_jit.nn.experts import describe
from cake_jit.nn.fallbacks import Fallbacks, Reporter
from cake_jit.nn.fp8 import experts as fp8_experts
from cake_jit.nn.isolation import in_own_thread
from cake_jit.nn.options import Options
from cake_jit.nn.stacks import IMPLEMENTATION

__all__ = ["register"]

_KNOWN = "_cake_jit_stacked"
_FALLBACKS = Fallbacks()


def register() -> None:
    """Lets models take `experts_implementation="cake_jit"`."""
    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
    if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):  # early releases of 5 have none
        finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _fp8_forward)


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    inputs = hidden_states, top_k_index, top_k_weights
    stacked = experts.__dict__.get(_KNOWN) or _recognize(experts, describe)
    cause = stacked if isinstance(stacked, str) else stacked.why_not(experts, *inputs)
    if cause is None:
        return stacked.run(experts, *inputs)
    Reporter(type(experts).__name__, _FALLBACKS).fall_back(cause, "grouped_mm runs")
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, *inputs)


def _fp8_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    inputs = hidden_states, top_k_index, top_k_weights
    known = experts.__dict__.get(_KNOWN) or _recognize(experts, fp8_experts.describe)
    reporter = Reporter(type(experts).__name__, _FALLBACKS)
    if isinstance(known, str):
        reporter.fall_back(known, "grouped_mm runs")
    elif (result := known.run(experts, reporter, *inputs)) is not None:
        return result
    return finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS["grouped_mm"](experts, *inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _recognize(experts: Any, describe: Callable[[Any, Context], object]) -> Any:
    """How to run the module, or else why not. The module keeps the answer."""
    try:
        context = Context(experts, Options("native", recompute=False, match_eager=True))
        found = in_own_thread(lambda: describe(experts, context))
    except Refusal as refusal:
        found = str(refusal)
    vars(experts)[_KNOWN] = found
    return found
