"""The forms behind the ops' FP8 GEMMs. A route may lead on from each to `fp8_gemm`'s.

Which of the others a call runs depends on its size and its device, so a usage record may lack them.
Only `of_linear` and `of_experts_linear` show whether a cache was built for FP8 GEMMs.
"""

import torch

from cake_jit.jit.family import Value
from cake_jit.nn.gating import Gating
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use


def of_linear(dtype: torch.dtype) -> list[Use]:
    """Backward is PyTorch's."""
    return [Use("fp8_decode.linear", {"dtype": FLOATS[dtype]})]


def of_experts_linear(dtype: torch.dtype) -> list[Use]:
    return [Use("fp8_decode.experts_linear", {"dtype": FLOATS[dtype]})]


def of_mlp(gating: Gating, dtype: torch.dtype) -> list[Use]:
    """Of forward."""
    gate_up = Use("fp8_decode.gate_up", gating.options(dtype))
    return [gate_up, _activation(gating, True, dtype), *of_linear(dtype)]


def of_frozen_mlp(gating: Gating, dtype: torch.dtype, backward: bool) -> list[Use]:
    """Backward is that of 16-bit weights, whose kernels `gated_mlp.gate_up` brings along."""
    native = [Use("gated_mlp.gate_up", gating.options(dtype))] if backward else []
    return of_mlp(gating, dtype) + native


def of_experts(gating: Gating, has_gate: bool, dtype: torch.dtype) -> list[Use]:
    """Of forward."""
    plain = {"dtype": FLOATS[dtype]}
    found = [*of_experts_linear(dtype), _activation(gating, has_gate, dtype)]
    if has_gate and not gating.interleaved:
        found.append(Use("fp8_decode.experts_gate_up", gating.options(dtype)))
    rows = Use("moe_rows.sort", {}), Use("moe_rows.gather", plain), Use("moe_rows.combine", plain)
    return [*found, *rows]


def of_trained_experts(
    gating: Gating, has_gate: bool, dtype: torch.dtype, backward: bool
) -> list[Use]:
    """All but those that backward shares with 16-bit experts."""
    options: dict[str, Value] = {"dtype": FLOATS[dtype], "skip_padding": True}
    sides = ("row", "col", "both") if backward else ("row", "col")
    found = [Use(f"gated_act.fp8_block_2d_quantize_{side}", options) for side in sides]
    if backward:
        found.append(Use("fp8_gemm.experts_gates_grad", gating.options(dtype)))
    return found + of_experts(gating, has_gate, dtype)


def _activation(gating: Gating, has_gate: bool, dtype: torch.dtype) -> Use:
    """Where no GEMM has it for an epilogue."""
    layout = {"gated": has_gate, "interleaved": gating.interleaved}
    return Use("gated_act.fp8_block_fwd_row", gating.options(dtype) | layout)
