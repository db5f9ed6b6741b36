"""An FP8 checkpoint runs on our ops, and gives its own results."""

import copy
import functools
import importlib
import io

import pytest
import torch
from nn.fp8_checks import EXPERTS, LAYER, Q_PROJ, assert_as_unpatched, distance, quantizing_norms
from nn.fp8_models import (
    SETTINGS,
    finegrained_fp8,
    fp8_model,
    logits_of,
    patched_fp8_model,
    script,
    unpatched,
)
from nn.models import attributes, batches, outcome, transformers
from nn.test_compiled_layers import compile_each_layer
from nn.test_warmup import programs_in, recorded  # noqa: F401
from support import needs

import cake_jit


@pytest.mark.parametrize(
    ("family", "calls", "norms"),
    [
        ("llama", {"fp8_linear": 8, "gated_mlp": 2}, (1, 3)),
        ("qwen3", {"fp8_linear": 8, "gated_mlp": 2}, (1, 3)),
        ("phi3", {"fp8_linear": 4, "gated_mlp": 2}, (1, 3)),
        ("qwen3_moe", {"fp8_linear": 8, "moe_experts": 2}, (1, 1)),  # a router reads 16 bits
        ("deepseek_v3", {"fp8_linear": 10, "gated_mlp": 2, "moe_experts": 1}, (1, 2)),
    ],
)
@torch.no_grad()
def test_it_runs_on_our_ops(family, calls, norms, device, ops, launches):
    model = fp8_model(family, device)
    before, state = attributes(model), copy.deepcopy(model.state_dict())
    report = cake_jit.patch(model, strict=True)
    assert not report.skipped
    assert_as_unpatched(model)
    assert (ops, quantizing_norms(launches)) == (calls, norms)
    assert launches["rope.fwd"] + launches["rope.norm_fwd"] == 2
    assert launches["moe_route.fwd"] == ops["moe_experts"]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    cake_jit.unpatch(model)
    assert attributes(model) == before


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_bf16_is_the_same_in_every_mode(family, device):
    model, _ = patched_fp8_model(family, device, torch.bfloat16, strict=True)
    each_for_itself = logits_of(model)
    assert each_for_itself.dtype == torch.bfloat16
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert logits_of(model).equal(each_for_itself)
    exact = unpatched(fp8_model(family, device), logits_of)
    assert distance(each_for_itself, exact) < 1.5 * distance(unpatched(model, logits_of), exact)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_gradients_pass_through_frozen_weights(family, device, losses):
    model, _ = patched_fp8_model(
        family, device, loss=True, recompute=family == "llama", strict=True
    )
    (tokens,) = batches(device)
    found = outcome(model.train(), tokens)
    expected = unpatched(model, lambda each: outcome(each, tokens))
    for name in ("model.embed_tokens.weight", f"{LAYER}.input_layernorm.weight"):
        assert distance(found[name], expected[name]) < 0.02
    assert not [name for name in found if name.endswith(("proj.weight", "scale_inv", "_proj"))]
    assert losses == {"linear_cross_entropy": 1}


def test_it_registers_beside_a_transformers_with_no_fp8_implementations(monkeypatch):
    integration = pytest.importorskip("cake_jit.integrations.transformers")
    monkeypatch.delattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS")
    importlib.reload(integration).register()
    assert "cake_jit" in integration.ALL_EXPERTS_FUNCTIONS


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True])
def test_lora_trains(is_late, ops):
    peft = pytest.importorskip("peft")
    model = patched_fp8_model("qwen3")[0] if is_late else fp8_model("qwen3")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    if not is_late:
        cake_jit.patch(model, strict=True)
    with torch.no_grad():
        assert_as_unpatched(model)
    assert ops == {"fp8_linear": 14}
    found = outcome(model, batches("cpu")[0])
    assert len(found) == 1 + 8
    assert all(each.any() for each in found.values())


@pytest.mark.slow
def test_it_generates_from_a_cache(device):
    model, _ = patched_fp8_model("qwen3_moe", device, strict=True)
    settings = {"max_new_tokens": 3, "use_cache": True, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    prompts = batches(device)[0].clamp(min=1)
    assert_as_unpatched(model, lambda each: torch.cat(each.generate(prompts, **settings).logits))


@torch.no_grad()
def test_copies_are_patched_and_other_models_are_not(launches):
    model, other = patched_fp8_model("deepseek_v3", strict=True)[0], fp8_model("deepseek_v3")
    expected = logits_of(model)
    assert logits_of(copy.deepcopy(model)).equal(expected)
    torch.save(model.model.layers, file := io.BytesIO())
    model.model.layers = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert logits_of(model).equal(expected)
    assert quantizing_norms(launches) == (3, 6)
    assert Q_PROJ not in cake_jit.patch(other, fp8_weights=False).patched
    with pytest.raises(ImportError, match="the hub was asked"):
        logits_of(other)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dynamic"), [("qwen3", True), ("qwen3_moe", None)])
@torch.no_grad()
def test_compiled_layers_share_a_graph(family, dynamic, device):
    model, _ = patched_fp8_model(family, device, torch.bfloat16, strict=True)
    expected, graphs = logits_of(model), compile_each_layer(model, dynamic)
    assert logits_of(model).equal(expected)
    assert len(graphs) <= (2 if dynamic else 1)  # Dynamo starts again to make floats constant
    code = graphs[-1]
    counts = [code.count(f"ops.cake_jit.{op}.") for op in ("rms_norm_quantize", "fp8_linear")]
    assert counts == [1 if "moe" in family else 2, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("length", [1, 160])
@torch.no_grad()
def test_a_cuda_graph_replays(family, length):
    model, _ = patched_fp8_model(family, "cuda", torch.bfloat16, strict=True)
    x = torch.randn(1, length, 192, device="cuda", dtype=torch.bfloat16)
    angles = model.model.rotary_emb(x, torch.arange(length, device="cuda")[None])
    layer, graph = model.model.layers[0], torch.cuda.CUDAGraph()
    layer(x, position_embeddings=angles)
    with torch.cuda.graph(graph):
        found = layer(x, position_embeddings=angles)
    x.normal_()
    graph.replay()
    assert found.equal(layer(x, position_embeddings=angles))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
@torch.no_grad()
def test_narrower_scales_are_widened(dtype, device):
    model = fp8_model("deepseek_v3", device)
    for name, each in model.named_parameters():
        if name.endswith("scale_inv"):
            each.data = each.data.to(dtype)
    assert not cake_jit.patch(model, strict=True).skipped
    assert_as_unpatched(model)


@pytest.mark.slow
@torch.no_grad()
def test_it_is_an_experts_implementation_too(ops):
    pytest.importorskip("cake_jit.integrations.transformers").register()
    model, report = patched_fp8_model("qwen3_moe", experts=False)
    assert not report.patched[EXPERTS].startswith("moe_experts")
    model.config._experts_implementation = "cake_jit"
    assert_as_unpatched(model)
    assert ops["moe_experts"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
def test_warmup_names_all_that_runs(backward, device, recorded, tmp_path):  # noqa: F811
    model, _ = patched_fp8_model("deepseek_v3", device, torch.bfloat16)
    with torch.no_grad():
        logits_of(model)
    if backward:
        outcome(model, batches(device)[0])
    cake_jit.warmup(model.to("meta"), save_record=tmp_path / "said.txt", backward=backward)
    ran, said = (programs_in(each, "sm_90a") for each in (recorded, tmp_path / "said.txt"))
    assert ran <= said, recorded.read_text()
    assert len(said) <= 2.5 * len(ran)


@pytest.mark.slow
def test_a_checkpoint_of_a_real_model_keeps_its_perplexity(device, ops, launches):
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        tokenizer, original = transformers.AutoTokenizer.from_pretrained(name), script["load"](name)
    except OSError:
        needs(False, "the model")
    tokens = tokenizer(script["python_reference"]()[:50_000], verbose=False).input_ids
    windows, model = script["windows_of"](tokens, 2, 256), script["through_checkpoint"](name)
    assert not cake_jit.patch(model, strict=True).skipped
    perplexity = functools.partial(script["perplexity"], windows=windows.to(device))
    found = perplexity(model.to(device))
    assert ops == {"fp8_linear": 2 * 30 * 4, "gated_mlp": 2 * 30}
    assert sum(quantizing_norms(launches)) == 2 * 30 * 2
    assert found < 1.03 * unpatched(model, perplexity)
    # transformers 5.17 writes a worse checkpoint, as it rounds to FP8 before it scales too.
    assert found < 1.1 * perplexity(original.to(device))
