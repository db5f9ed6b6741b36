"""The forms that the plugin may run for a checkpoint, from its `config.json` alone.

That file does not say all: the pairing of RoPE is in the model's code, and the cache's dtype is a
flag of the server. Each such choice is taken both ways.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cake_jit import textfile
from cake_jit.activation import Activation
from cake_jit.errors import ORDINARY, located, reraise_interrupt
from cake_jit.integrations.vllm import parts
from cake_jit.jit.family import Value
from cake_jit.routing.usage import Use

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act")


def read_config(model: str) -> dict[str, Any]:
    """`model` is the file, its folder, or a name on the Hugging Face Hub."""
    file = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not (Path(model).exists() or model.endswith(".json")):
        file = _downloaded(model)
    with located(file, ValueError):
        config = textfile.parse_json(textfile.read_text(file))
        if "model_type" not in config and "architectures" not in config:
            raise ValueError("is not a model's config.json: it has no model_type or architectures")
    return config


def forms_of(config: dict[str, Any], dtype: Value | None = None) -> list[Use]:
    """`dtype` stands for vLLM's `--dtype`. Without it, vLLM serves FP32 checkpoints in BF16."""
    if dtype is None:
        dtype = "fp16" if "float16" in _values(config, "dtype", "torch_dtype") else "bf16"
    if dtype not in ("bf16", "fp16"):
        raise ValueError(f"the plugin leaves a model in {dtype} to vLLM; choose bf16 or fp16")
    name, precisions = str(dtype), (False, True) if _is_block_fp8(config) else (False,)
    has_experts = any(_values(config, *_EXPERT_COUNTS))
    # A model's code may read "gelu" as its approximation, and a draft or a tower may use SiLU.
    has_gelu = any("gelu" in str(each) for each in _values(config, *_ACTIVATION_KEYS))
    activations = [Activation(kind) for kind in parts.ACTIVATIONS[: None if has_gelu else 1]]

    uses = parts.routing_forms(name) if has_experts else []
    for norms, interleaved, fp8_cache in itertools.product((False, True), repeat=3):
        uses += parts.rope_forms(name, norms, interleaved, fp8_cache)
    for fp8, activation in itertools.product(precisions, activations):
        uses += parts.norm_forms(name, fp8) + parts.mlp_forms(name, fp8, activation)
        if has_experts:
            uses += parts.experts_forms(name, fp8, activation)
    return uses


def _is_block_fp8(config: dict[str, Any]) -> bool:
    """Raises `ValueError` for a quantization that the plugin leaves to vLLM."""
    found = [each for each in _values(config, "quantization_config") if isinstance(each, dict)]
    for each in found:
        if not parts.is_block_fp8(each.get("quant_method"), each.get("weight_block_size")):
            raise ValueError(
                f"the plugin leaves this model to vLLM: its quantization, "
                f"{each.get('quant_method')}, is not FP8 in blocks of 128 x 128"
            )
    return bool(found)


def _values(config: dict[str, Any], *keys: str) -> Iterator[Any]:
    """At any depth, since a multimodal model has a config for each of its parts."""
    for key, value in config.items():
        if key in keys:
            yield value
        elif isinstance(value, dict):
            yield from _values(value, *keys)


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except ORDINARY as error:
        reraise_interrupt(error)
        raise ValueError(
            f"{name} is no file or folder, and huggingface_hub gave no config.json for it: {error}"
        ) from None
