"""Puts the parts into a model. Each is a module with `is_candidate` and `plan`."""

import hashlib
import importlib
from typing import Any

import torch
from vllm import envs

from cake_jit import __version__
from cake_jit.errors import Refusal
from cake_jit.integrations.vllm.host import Change, Host
from cake_jit.integrations.vllm.parts import is_block_fp8
from cake_jit.integrations.vllm.report import Report, explain
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.devices import target_of
from cake_jit.routing.prewarm import load_all
from cake_jit.routing.selection import with_needs

# Ours were measured against vLLM's on Hopper only. The CPU is where tests run.
_ARCHS = ("sm_90a", "cpu")


def take_over(
    model: torch.nn.Module, parts: list[str], vllm_config: Any, model_config: Any, prefix: str = ""
) -> Report:
    """The last three are the arguments of vLLM's `create_model`."""
    host, report = _checked_host(model, vllm_config, model_config), Report()
    for part in parts:
        try:
            changes = _planned(part, model, host, report)
        except Exception as error:
            report.remarks.append(f"It leaves {part} to vLLM: {explain(error)}.")
            continue
        for name, change in changes.items():
            for step in change.steps:
                step()
            report.taken.setdefault(part, []).append(name)
    if report.taken:
        _enter_cache_key(vllm_config, report)
    return report


def _checked_host(model: torch.nn.Module, config: Any, model_config: Any) -> Host:
    device, offload = next(model.parameters()).device, config.offload_config
    method, blocks = (
        model_config.quantization,
        getattr(config.quant_config, "weight_block_size", ()),
    )
    if config.lora_config is not None:
        raise Refusal("LoRA is on")
    if envs.VLLM_BATCH_INVARIANT:
        raise Refusal("the batch-invariant mode is on")
    if method is not None and not is_block_fp8(method, blocks):
        raise Refusal(f"its quantization, {method}, is not FP8 in blocks of 128 x 128")
    if model_config.dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(f"its dtype is {model_config.dtype}")
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise Refusal("weights are offloaded")
    if not isinstance(config.additional_config, dict):
        raise Refusal("additional_config, which must hold its compile-cache key, is not a dict")
    try:
        arch = target_of(device).arch
    except ValueError as error:
        raise Refusal(error) from None
    if arch not in _ARCHS:
        raise Refusal(f"this GPU is {arch}, and only on Hopper is it known to be faster")
    return Host(config, device, FLOATS[model_config.dtype], method is not None)


def _planned(part: str, model: torch.nn.Module, host: Host, report: Report) -> dict[str, Change]:
    """The changes by module, with their kernels built and loaded for every size."""
    planner: Any = importlib.import_module(f"{__package__}.{part}")
    changes: dict[str, Change] = {}
    for name, module in model.named_modules():
        if planner.is_candidate(module):
            try:
                changes[name] = planner.plan(module, host)
            except Refusal as refusal:
                report.left[part, str(refusal)] += 1
    uses = {repr(use): use for change in changes.values() for use in change.uses}
    if uses:
        load_all(host.device, with_needs(list(uses.values())))
    return changes


def _enter_cache_key(config: Any, report: Report) -> None:
    """A graph holds our ops and not their kernels, so routes do not matter to it."""
    earlier = config.additional_config.get("cake_jit")  # a target model's, if this is its draft
    key = hashlib.sha256(repr((__version__, report.taken, earlier)).encode()).hexdigest()
    config.additional_config = {**config.additional_config, "cake_jit": key[:20]}
