"""Recognizes the stacked experts of transformers, and fuses their activation.

Its `batched_mm`, `grouped_mm` and `deepgemm` implementations gate by calling `_apply_gate`. The
`eager` one is the class's own loop, which mostly spells the activation out; ours then replaces it.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.nn.fit import fit_merged
from cake_jit.nn.gating import Gating
from cake_jit.nn.install import Plan, Replacement, is_replaced
from cake_jit.nn.options import Options
from cake_jit.nn.plain import Bypassed, is_plain_tensor
from cake_jit.nn.probe import Refusal, isolated, stand_in, trace


class FusedGate(Replacement):
    method = "_apply_gate"

    def __init__(self, module: nn.Module, gating: Gating) -> None:
        super().__init__(module)
        self.gating, self.bypassed = gating, Bypassed(module)

    def __call__(self, gate_up: Tensor) -> Any:
        if self.active and is_plain_tensor(gate_up) and self.bypassed.are_unchanged(self.module):
            return self.gating(gate_up)
        return self.original(gate_up)


class FusedLoop(Replacement):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        experts: Any = self.module
        is_eager = experts.config._experts_implementation in ("eager", None)
        if self.active and is_eager and len(args) == 3 and not kwargs:
            return _loop(experts, experts._apply_gate, *args)
        return self.original(*args, **kwargs)


def _loop(
    experts: Any, gating: Callable[[Tensor], Tensor], x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`chosen` and `weights` are `[tokens, top_k]`. An index past the last is another rank's."""
    gate_up, down, result = experts.gate_up_proj, experts.down_proj, torch.zeros_like(x)
    for expert in chosen[chosen < experts.num_experts].unique().tolist():
        slots, tokens = torch.where(expert == chosen.T)
        y = F.linear(gating(F.linear(x[tokens], gate_up[expert])), down[expert])
        result.index_add_(0, tokens, (y * weights[tokens, slots, None]).to(x.dtype))
    return result


def recognize(module: nn.Module, options: Options) -> Plan | None:
    """None if the module holds no stack of gated experts."""
    stack = module._parameters.get("gate_up_proj")
    if stack is None or stack.dim() < 3:
        return None
    if not hasattr(type(module), "_apply_gate"):
        raise Refusal("its experts have no _apply_gate to replace")
    for method in ("forward", "_apply_gate"):
        if is_replaced(module, method):
            raise Refusal(f"its {method} was already replaced")

    def apply_gate(gate_up: Tensor) -> Any:
        double = stand_in(module, True)
        with isolated(double):
            return double._apply_gate(gate_up)

    width = stack.shape[2 if getattr(module, "is_transposed", False) else 1] // 2
    gating = fit_merged(trace(module, "_apply_gate"), max(width, 1), apply_gate)
    gate = FusedGate(module, replace(gating, match_eager=options.match_eager))
    how = f"gated_act in the experts, {gating}"
    if options.precision != "native" or options.recompute:
        how += "; precision and recompute do not apply"

    if "_apply_gate" in inspect.unwrap(type(module).forward).__code__.co_names:
        return Plan(how, (gate,))
    try:
        for training in (True, False):
            _confirm_loop(module, gating, training)
    except Refusal as refusal:
        return Plan(f"{how}; not in the eager implementation, as {refusal}", (gate,))
    return Plan(how, (gate, FusedLoop(module)))


def _confirm_loop(module: Any, gating: Gating, training: bool) -> None:
    """Compares the class's loop with ours, on narrow experts and tokens from small to huge."""
    count, tokens, hidden, width = getattr(module, "num_experts", None), 12, 3, 4
    if not isinstance(count, int) or not hasattr(module, "config"):
        raise Refusal("it has no num_experts or no config")
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    double = stand_in(
        module,
        training,
        config=SimpleNamespace(_experts_implementation="eager"),
        gate_up_proj=normal(count, 2 * width, hidden),
        down_proj=normal(count, hidden, width),
    )
    with isolated(double):
        x = normal(tokens, hidden) * torch.logspace(-2, 20, tokens, dtype=torch.float64)[:, None]
        weights, chosen = normal(tokens, min(count, 3)).sigmoid().sort(descending=True)
        expected = _loop(double, gating.in_pytorch, x, chosen, weights)
        if not torch.allclose(double.forward(x, chosen, weights), expected, rtol=1e-9, atol=1e-12):
            raise Refusal("its loop computes something else")
