"""The plugin's parts, which of them are asked for, and the forms that each runs.

The server and `prewarm --vllm` both take their forms from here, so this needs no vLLM and no torch.
"""

from cake_jit import settings
from cake_jit.activation import Activation, activation_options
from cake_jit.errors import CakeJitError, unknown
from cake_jit.integrations.vllm import VARIABLE
from cake_jit.jit.family import Value
from cake_jit.routing.usage import Use

TESTED_VERSIONS = ("0.35.0", "0.36.0")

PARTS = ("norms", "rope", "linear", "mlp", "routing", "experts")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def untested(version: str) -> str | None:
    if version.partition("+")[0] in TESTED_VERSIONS:
        return None
    return f"the plugin was tested with vLLM {' and '.join(TESTED_VERSIONS)}, and this is {version}"


def chosen_parts() -> list[str]:
    try:
        return list(PARTS) if settings.flag(VARIABLE) else []
    except CakeJitError:
        names = (settings.variable(VARIABLE) or "").lower().replace(",", " ").split()
    for name in names:
        if name not in PARTS:
            raise ValueError(f"{VARIABLE}: {unknown('part', name, PARTS, list_all=True)}")
    return [part for part in PARTS if part in names]


def is_block_fp8(method: object, block_size: object) -> bool:
    return method == "fp8" and block_size == [128, 128]


def linear_forms(dtype: str, fp8: bool) -> list[Use]:
    return [Use("fp8_decode.linear" if fp8 else "gated_mlp.down", {"dtype": dtype})]


def mlp_forms(dtype: str, fp8: bool, activation: Activation) -> list[Use]:
    form = "fp8_decode.gate_up" if fp8 else "gated_mlp.gate_up"
    return [Use(form, _gating(dtype, activation)), *linear_forms(dtype, fp8)]


def rope_forms(dtype: str, norms: bool, interleaved: bool, fp8_cache: bool) -> list[Use]:
    options: dict[str, Value] = {"dtype": dtype, "interleaved": interleaved}
    form = "rope.cache_fwd" if norms else "rope.plain_cache_fwd"
    if not fp8_cache:
        return [Use(form, options)]
    queries = Use("gated_act.fp8_tensor_quantize_row", {"dtype": dtype})
    return [Use(form, options | {"cache": "fp8"}), queries]


def routing_forms(dtype: str) -> list[Use]:
    """A router's logits may be FP32."""
    return [Use("moe_route.fwd", {"dtype": each}) for each in (dtype, "fp32")]


def experts_forms(dtype: str, fp8: bool, activation: Activation) -> list[Use]:
    if fp8:
        gate_up, down = "fp8_decode.experts_gate_up", "fp8_decode.experts_linear"
    else:
        gate_up, down = "moe_experts.gate_up", "moe_experts.down"
    return [Use(gate_up, _gating(dtype, activation)), Use(down, {"dtype": dtype})]


def norm_forms(dtype: str, quantizes: bool) -> list[Use]:
    name = "fp8_block_fwd" if quantizes else "fwd"
    added = Use(f"rms_norm.add_{name}", {"dtype": dtype, "round_sum": False})
    return [Use(f"rms_norm.{name}", {"dtype": dtype}), added]


def _gating(dtype: str, activation: Activation) -> dict[str, Value]:
    return {"dtype": dtype, **activation_options(activation, match_eager=False, itemsize=2)}
