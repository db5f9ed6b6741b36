"""Models whose layers are transformers' FP8Linear and FP8Experts."""

import copy
import functools
import importlib
import io

import pytest
import torch
from nn.conftest import count_calls
from nn.fp8_models import (
    SETTINGS,
    finegrained_fp8,
    fp8_model,
    logits_of,
    patched_fp8_model,
    script,
    unpatched,
)
from nn.models import attributes, batches, build, outcome, transformers
from nn.test_compiled_layers import compile_each_layer
from nn.test_warmup import programs_in, recorded  # noqa: F401
from support import needs
from torch import nn

import cake_jit
from cake_jit.nn import prebuilt, stacks
from cake_jit.nn.fp8 import experts, linear, mlp

LAYER = "model.layers.1"
Q_PROJ, EXPERTS = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise ImportError("the hub was asked")

    for name in ("fp8_linear", "load_finegrained_fp8_kernel"):
        monkeypatch.setattr(finegrained_fp8, name, refuse)


@pytest.fixture
def ops(monkeypatch):
    return count_calls(monkeypatch, fp8_linear=linear, gated_mlp=mlp, moe_experts=stacks)


def distance(found, expected):
    """The rows' lower quartile. One code that rounds the other way moves its token and the next."""
    found, expected = found.float(), expected.float()
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nanquantile(0.25)


def assert_as_unpatched(model, call=logits_of):
    assert distance(call(model), unpatched(model, call)) < 1e-4


def quantizing_norms(launches):
    return launches["rms_norm.fp8_block_fwd"], launches["rms_norm.add_fp8_block_fwd"]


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


@torch.no_grad()
def test_a_layer_quantizes_four_times(device, launches):
    model, report = patched_fp8_model("qwen3", device, torch.bfloat16)
    assert report.patched[LAYER].endswith(
        "; input_layernorm quantizes for q_proj, k_proj, v_proj"
        "; post_attention_layernorm quantizes for mlp"
    )
    assert report.patched[f"{LAYER}.mlp"] == "gated_mlp, silu, FP8 weights"
    model(batches(device)[0].repeat(16, 1))  # too many for kernels that quantize as they load
    assert quantizing_norms(launches) == (1, 3)
    assert launches["gated_act.fp8_block_quantize_row"] == 2  # for o_proj
    assert launches["gated_act.fp8_block_fwd_row"] <= 2  # or in the GEMM's epilogue
    assert launches["rms_norm.fwd"] + launches["rms_norm.add_fwd"] == 1  # for the head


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


def doubling_input(module):
    def double(_, args, kwargs):
        (args[0] if args else kwargs["hidden_states"]).mul_(2)

    return module.register_forward_pre_hook(double, with_kwargs=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["", "self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj", "mlp.act_fn"]
)
@torch.no_grad()
def test_a_hook_gets_a_tensor_and_may_change_it_in_place(name):
    model, report = patched_fp8_model("qwen3")
    before = logits_of(model)
    with doubling_input(model.model.layers[1].get_submodule(name)):
        assert_as_unpatched(model)
        assert distance(logits_of(model), before) > 0.05
    assert not name or "has a hook" in report.fallbacks[LAYER]
    assert logits_of(model).equal(before)


@torch.no_grad()
def test_a_norm_that_is_hooked_or_called_alone_returns_a_tensor():
    model, _ = patched_fp8_model("qwen3")
    norm = model.model.layers[1].input_layernorm
    assert norm(torch.ones(2, 192)).dtype == torch.float32
    norm.register_forward_hook(lambda _, args, result: 2 * result)
    assert_as_unpatched(model)


@torch.no_grad()
def test_recorded_outputs_are_no_fallback(launches):
    model, _ = patched_fp8_model("qwen3", strict=True)
    expected = logits_of(model)
    assert model(batches("cpu")[0], output_hidden_states=True).logits.equal(expected)
    assert sum(quantizing_norms(launches)) == 8
    model.model.layers[1].self_attn.register_forward_hook(lambda *_: None, with_kwargs=True)
    with pytest.raises(cake_jit.CakeJitError, match="its self_attn has a hook"):
        logits_of(model)


@torch.no_grad()
def test_a_weight_may_be_dequantized_later():
    model, report = patched_fp8_model("qwen3")
    layer = model.get_submodule(Q_PROJ)
    layer.weight = nn.Parameter(layer.weight.float() / 2000)
    del layer.weight_scale_inv
    assert_as_unpatched(model)
    assert report.fallbacks[Q_PROJ].startswith("its weight is now torch.float32")


@torch.no_grad()
def test_without_fp8_weights_experts_stay_as_they_are():
    assert EXPERTS not in cake_jit.patch(fp8_model("qwen3_moe"), fp8_weights=False).patched
    model, _ = patched_fp8_model("qwen3_moe")
    cake_jit.patch(model, fp8_weights=False)
    assert_as_unpatched(model)


def test_it_registers_beside_a_transformers_with_no_fp8_implementations(monkeypatch):
    integration = pytest.importorskip("cake_jit.integrations.transformers")
    monkeypatch.delattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS")
    importlib.reload(integration).register()
    assert "cake_jit" in integration.ALL_EXPERTS_FUNCTIONS


class Changing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        x *= 2
        return self.inner(x)


class Gated(Changing):
    def forward(self, x):
        return self.inner(x) * x.sigmoid()


class Capturing(Changing):
    def forward(self, x):
        def again():
            return self.inner(x) + x

        y = self.inner(x)
        return y + again()


class Passing(Changing):
    def forward(self, x):
        return self.inner(x).view(x.size(0), *x.shape[1:]).to(x.device, x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Changing, Gated, Capturing, Passing])
@pytest.mark.parametrize("is_late", [False, True])
@torch.no_grad()
def test_a_norm_quantizes_only_if_nothing_else_reads_it(wrapper, is_late, launches):
    model = patched_fp8_model("qwen3")[0] if is_late else fp8_model("qwen3")
    model.model.layers[1].mlp = wrapper(model.model.layers[1].mlp)
    if not is_late:
        cake_jit.patch(model, strict=True)
    assert_as_unpatched(model)
    assert sum(quantizing_norms(launches)) == 3 + (wrapper is Passing and not is_late)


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


def given(**values):
    def change(module):
        for name, value in values.items():
            is_tensor = torch.is_tensor(value)
            setattr(module, name, nn.Parameter(value, False) if is_tensor else value)

    return change


@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        (Q_PROJ, given(activation_scheme="static"), "its activations have static scales"),
        (Q_PROJ, given(block_size=None), "it has one scale for a whole matrix"),
        (Q_PROJ, given(block_size=(1, 32)), "its blocks are 1 x 32, not 128 x 128"),
        (Q_PROJ, given(weight=torch.ones(128, 192)), "its weight was left in torch.float32"),
        (Q_PROJ, given(weight_scale_inv=torch.ones(1, 1)), "one scale for each block"),
        (EXPERTS, given(activation_scheme="static"), "its activations have static scales"),
        (EXPERTS, given(down_proj=torch.ones(4, 192, 64).char()), "its down_proj is packed FP4"),
    ],
)
def test_other_quantizations_are_skipped(name, change, why):
    model = fp8_model("qwen3_moe")
    change(model.get_submodule(name))
    report = cake_jit.patch(model)
    assert report.skipped.keys() == {name}
    assert why in report.skipped[name]
    assert ("quantizes" in report.patched[LAYER]) == (name == EXPERTS)


def test_wrapped_experts_say_that_they_do_not_train_in_fp8():
    model = build("qwen3_moe", num_hidden_layers=2)
    wrapped, model.config._experts_implementation = model.get_submodule(EXPERTS), "cake_jit"
    wrapped.forward = functools.partial(wrapped.forward)  # as expert parallelism does
    assert cake_jit.patch(model, precision="fp8").skipped[EXPERTS].endswith("runs without fp8")


def test_a_grouped_linear_layer_is_skipped():
    layer = finegrained_fp8.FP8GroupedLinear(128, 256, 2, (128, 128))
    assert "just one GEMM" in cake_jit.patch(layer).skipped[""]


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


@torch.no_grad()
def test_experts_with_another_activation_run_each_by_itself(monkeypatch):
    model, ops = fp8_model("qwen3_moe"), count_calls(monkeypatch, fp8_linear=experts)
    model.get_submodule(EXPERTS).act_fn = nn.Tanh()
    report = cake_jit.patch(model)
    assert report.patched[EXPERTS].startswith("fp8_linear for each expert; not moe_experts")
    doubling_input(model.model.layers[0].mlp.experts.act_fn)
    assert_as_unpatched(model)
    assert report.fallbacks["model.layers.0.mlp.experts"].endswith("each expert runs by itself")
    assert ops == {"fp8_linear": 16}


@pytest.mark.slow
@torch.no_grad()
def test_float64_needs_no_hub_either(ops):
    model, report = patched_fp8_model("deepseek_v3", "cpu", torch.float64)
    assert distance(logits_of(model), unpatched(model, logits_of)) < 0.1  # it rounds no activation
    assert not ops
    assert report.fallbacks[EXPERTS].endswith("float64, so its weights are dequantized")


@pytest.mark.slow
@torch.no_grad()
def test_an_older_cache_keeps_running(monkeypatch, ops, launches):
    model, report = patched_fp8_model("deepseek_v3")
    expected = unpatched(model, logits_of)

    def lacking_fp8(device, uses, caches):
        return "it is not prebuilt" if any("fp8" in form for form, _ in uses) else None

    monkeypatch.setattr(prebuilt, "_look_up", lacking_fp8)
    monkeypatch.setattr(prebuilt.settings, "flag", lambda name: name == "CAKE_JIT_NO_COMPILE")
    assert distance(logits_of(model), expected) < 0.1
    assert not ops
    assert not [form for form in launches if "fp8" in form]
    assert {LAYER, EXPERTS} < report.fallbacks.keys()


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
