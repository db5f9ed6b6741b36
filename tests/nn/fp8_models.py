"""Small models that transformers has quantized, and its GEMM in plain PyTorch."""

import copy
import functools
import runpy
import tempfile

import pytest
import torch
import torch.nn.functional as F
from nn.models import batches, build
from nn.test_experts import GROUPED, LATENT
from support import ROOT

import cake_jit

pytest.importorskip("accelerate")
finegrained_fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
script = runpy.run_path(str(ROOT / "scripts/fp8_perplexity.py"))

# The hidden size ends in a partial block.
SIZES = {"hidden_size": 192, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
SIZES |= {"use_cache": False, "initializer_range": 0.05}
SETTINGS = {
    "llama": {"attention_bias": True, "intermediate_size": 208},
    "qwen3": {},
    "phi3": {},
    "qwen3_moe": {"moe_intermediate_size": 128},
    "deepseek_v3": GROUPED
    | LATENT
    | {"moe_intermediate_size": 128, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 32, "q_lora_rank": 32},
}


@functools.cache
def _quantized(family):
    model = build(family, **SIZES | SETTINGS[family])
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") or "norm" in name:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return script["load"](folder, quantize=True, dtype=torch.float32)


def fp8_model(family="llama", device="cpu", dtype=torch.float32):
    model = copy.deepcopy(_quantized(family)).to(device)
    model.set_attn_implementation("eager")  # whose kernels do not depend on the grad mode
    for name, each in model.named_parameters():
        if each.dtype == torch.float32 and not name.endswith("scale_inv"):
            each.data = each.data.to(dtype)
    return model


def patched_fp8_model(*arguments, **settings):
    model = fp8_model(*arguments)
    return model, cake_jit.patch(model, **settings)


def logits_of(model):
    return model(batches(model.device)[0]).logits


def hub_gemm(x, weight, scales, block_size=None, bias=None, *_, **__):
    """What the kernel from the hub computes. The gradient passes straight through."""
    rows, columns = weight.shape
    blocks = F.pad(x.detach().float(), (0, -columns % 128)).unflatten(-1, (-1, 128))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    rounded = ((blocks / steps).to(weight.dtype).float() * steps).flatten(-2)[..., :columns]
    factors = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    y = F.linear(rounded + (x - x.detach()).float(), (weight.float() * factors).detach())
    return (y if bias is None else y + bias).to(x.dtype)


def unpatched(model, call):
    """`call` of a copy that runs transformers' own code around `hub_gemm`."""
    model = copy.deepcopy(model)
    cake_jit.unpatch(model)
    model.config._experts_implementation = "eager"
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(finegrained_fp8, "fp8_linear", hub_gemm)
        return call(model)
