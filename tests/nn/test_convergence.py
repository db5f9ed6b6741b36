"""Patched models learn and speak as they did."""

import copy

import pytest
import torch
from nn.models import (
    FAMILIES,
    ROUTED,
    assert_near,
    batches,
    build,
    outcome,
    pair,
    train,
    transformers,
)
from support import needs

import cake_jit

# One family for each way through the kernels. The others repeat these.
DISTINCT = ("llama", "gemma2", "phi3", "falcon_h1", "mixtral", "gpt_oss", "qwen3", "qwen2_vl")


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_losses_agree(family, device, ops, norms, launches):
    eager = build(family, device)
    patched = copy.deepcopy(eager)
    report = cake_jit.patch(patched)
    mlps = [how for how in report.patched.values() if how.startswith(("gated_", "moe_experts"))]
    routed = [f"{ROUTED}, and moe_route"] * (family == "llama4_text")
    assert mlps == routed + [FAMILIES[family].how] * (2 if family == "qwen2_5_vl" else 1)
    kinds = {name: type(each).__name__ for name, each in patched.named_modules()}
    rms_norms = {name for name, kind in kinds.items() if kind.endswith("Norm")}
    assert rms_norms <= report.patched.keys()
    assert list(report.skipped) == ["model.embed_tokens"] * family.startswith("gemma")  # it scales

    torch.testing.assert_close(train(patched), train(eager), rtol=0, atol=1e-5)
    assert ops["gated_act"] == 0
    assert ops["gated_mlp"] + launches["moe_rows.sort"] >= 32 * len(mlps)
    assert norms.total() >= 32 * len(rms_norms) > 0
    assert launches["rope.bwd"] + launches["rope.norm_bwd"] == 32 * (1 + family.endswith("_vl"))


@pytest.mark.slow
@pytest.mark.parametrize("family", DISTINCT)
def test_bf16_is_as_close_to_fp32_as_eager_is(family, device):
    distances = []
    for seed in range(6):
        exact = train(build(family, device, seed=seed), seed=seed)
        runs = [train(each, seed=seed) for each in pair(family, device, torch.bfloat16, seed)]
        distances.append([(run - exact).square().mean().sqrt() for run in runs])
    eager, patched = torch.tensor(distances).T
    assert patched.mean() <= eager.mean() + (eager.max() - eager.min())


@pytest.mark.slow
def test_experts_learn_in_fp8_as_in_bf16(device, launches):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "initializer_range": 0.02}
    eager, patched = pair("qwen3_moe", device, torch.bfloat16, **sizes)
    in_fp8 = copy.deepcopy(eager)
    report = cake_jit.patch(in_fp8, precision="fp8", strict=True)
    assert report.patched["model.layers.0.mlp.experts"] == f"{ROUTED}, fp8"
    expected, *found = (train(each, steps=16) for each in (eager, patched, in_fp8))
    assert expected[-1] < expected[0] / 4
    for losses in found:
        torch.testing.assert_close(losses, expected, rtol=0, atol=(expected[0] - expected[-1]) / 30)
    assert launches["gated_act.fp8_block_2d_quantize_both"] == 2 * 16


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("whole", [False, True])
def test_each_experts_implementation(family, implementation, whole, device, ops, launches):
    eager, patched = build(family, device), build(family, device)
    cake_jit.patch(patched, experts=whole)
    for model in (eager, patched):
        model.set_experts_implementation(implementation)
    (tokens,) = batches(device)
    found, expected = outcome(patched, tokens), outcome(eager, tokens)
    assert_near(found, expected, 1e-5) if whole else torch.testing.assert_close(found, expected)
    assert launches["moe_rows.sort"] == whole
    assert ops["gated_act"] == (0 if whole else 4 if implementation == "eager" else 1)


@pytest.mark.slow
def test_a_real_model_generates_the_same_tokens(device, ops):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        needs(False, "the model")
    prompt = tokenizer("The best way to bake a cake is", return_tensors="pt").to(device)
    settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
    expected = model.to(device).generate(**prompt, **settings)
    assert len(cake_jit.patch(model).patched) == 5 * 30 + 3
    assert model.generate(**prompt, **settings).equal(expected)
    assert ops == {"gated_mlp": 30 * 16}
