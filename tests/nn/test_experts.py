"""Whole layers of experts, and their routers, in the models of transformers."""

import copy
import pickle

import pytest
import torch
from nn.models import EXPERTS, assert_same_step, build

import cake_jit
from cake_jit.nn import prebuilt

GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 0,
}
LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SOFTMAX = "moe_route, softmax, top 2"
SIGMOID = "moe_route, sigmoid, top 3, in 2 of 4 groups, renormalized, times 2.5"
MODELS = {
    "mixtral": ({}, f"{SOFTMAX}, renormalized"),
    "qwen3_moe": ({}, SOFTMAX),
    "qwen3_5_moe_text": (
        QWEN | {"shared_expert_intermediate_size": 16, "layer_types": ["full_attention"]},
        f"{SOFTMAX}, renormalized",
    ),
    "deepseek_v3": (GROUPED | LATENT, SIGMOID),
    "glm4_moe": (GROUPED, SIGMOID),
    "gpt_oss": ({}, f"{SOFTMAX}, renormalized"),
    "llama4_text": (EXPERTS, "moe_experts, silu, and moe_route"),
    "nemotron_h": (
        GROUPED | {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 16},
        SIGMOID,
    ),
}
# Forward and backward each combine once.
ONE_STEP = {"moe_route.fwd": 1, "moe_route.bwd": 1, "moe_rows.sort": 1, "moe_rows.combine": 2}


def model_of(family, device="cpu", **settings):
    model = build(family, device, **MODELS[family][0] | {"use_cache": False} | settings)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
    return model


def patched_copy(model, **settings):
    patched = copy.deepcopy(model)
    return patched, cake_jit.patch(patched, strict=True, **settings)


def steps_in(launches):
    return {form: launches[form] for form in ONE_STEP}


@pytest.mark.parametrize("family", MODELS)
def test_a_step_is_the_same_and_runs_our_kernels(family, device, launches):
    eager = model_of(family, device)
    patched, report = patched_copy(eager)
    assert MODELS[family][1] in report.patched.values()
    assert not [name for name in report.skipped if "mlp" in name or "expert" in name]
    assert_same_step(patched, eager, rtol=1e-4, atol=1e-6)
    assert steps_in(launches) == ONE_STEP
    restored = pickle.loads(pickle.dumps(patched.model.layers[0]))
    patched.model.layers[0] = restored
    assert_same_step(patched, eager, rtol=1e-4, atol=1e-6)
    assert launches["moe_rows.sort"] == 2


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss"])
def test_a_router_returns_what_it_did_in_bf16(family):
    eager = model_of(family).bfloat16()
    patched, x = patched_copy(eager)[0], torch.randn(5, 32).bfloat16()
    name = next(name for name, each in eager.named_modules() if "Router" in type(each).__name__)
    found, expected = (each.get_submodule(name)(x) for each in (patched, eager))
    assert [(t.dtype, t.shape) for t in found] == [(t.dtype, t.shape) for t in expected]
    assert torch.equal(found[0], expected[0])


def test_a_router_that_scores_groups_by_their_best_is_left():
    settings = GROUPED | LATENT | {"topk_method": "group_limited_greedy"}
    report = cake_jit.patch(build("deepseek_v2", **settings))
    assert "none that moe_route makes" in report.skipped["model.layers.0.mlp.gate"]
    assert report.patched["model.layers.0.mlp.experts"] == "moe_experts, silu"


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("mixtral", "top_k", 1),
        ("qwen3_moe", "norm_topk_prob", True),
        ("deepseek_v3", "routed_scaling_factor", 10.0),
        ("llama4_text", "top_k", 3),
    ],
)
def test_a_routers_setting_that_changes_later_holds(family, setting, value, launches):
    eager = model_of(family)
    patched = copy.deepcopy(eager)
    report = cake_jit.patch(patched)
    name = next(name for name, each in eager.named_modules() if "Router" in type(each).__name__)
    for model in (eager, patched):
        setattr(model.get_submodule(name), setting, value)
    assert_same_step(patched, eager, rtol=1e-4, atol=1e-6)
    reads_it = family == "llama4_text"
    assert report.fallbacks.keys() == (set() if reads_it else {name})
    assert (launches["moe_route.fwd"], launches["moe_rows.sort"]) == (reads_it, 1)
    cake_jit.patch(patched, strict=True)
    assert_same_step(patched, eager, rtol=1e-4, atol=1e-6)
    assert launches["moe_route.fwd"] == reads_it + 1


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_too_many_experts_keep_their_own_code(family, launches):
    eager = model_of(family, num_local_experts=4097, intermediate_size=8)
    patched, report = patched_copy(eager)
    assert "it has more than 4096 experts" in report.skipped.values()
    assert_same_step(patched, eager, rtol=1e-4, atol=1e-6)
    assert not any(steps_in(launches).values())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_the_auxiliary_loss_and_checkpointing(family, launches):
    eager = model_of(family, output_router_logits=True, router_aux_loss_coef=1.0)
    patched = patched_copy(eager)[0]
    patched.gradient_checkpointing_enable()
    assert_same_step(patched.train(), eager.train(), rtol=1e-4, atol=1e-6)
    assert launches["moe_rows.sort"] == 2
    # Llama 4's router is called when a hook records its logits.
    assert launches["moe_route.fwd"] == (0 if family == "llama4_text" else 2)


def test_lora_on_frozen_experts(launches):
    peft = pytest.importorskip("peft")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False
    )
    eager = peft.get_peft_model(model_of("qwen3_moe"), config)
    assert_same_step(patched_copy(eager)[0], eager, rtol=1e-4, atol=1e-6)
    assert launches["moe_rows.sort"] == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "nemotron_h"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_layer_has_one_graph(family, device, launches):
    torch.compiler.reset()
    eager = model_of(family, device)
    patched = patched_copy(eager)[0]
    patched.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same_step(patched, eager, rtol=1e-4, atol=1e-6)
    assert steps_in(launches) == ONE_STEP


@pytest.mark.parametrize(
    ("settings", "activations"), [({"experts": False}, 1), ({"mlp": False}, 0)]
)
def test_they_can_be_left(settings, activations, launches, ops):
    eager = model_of("mixtral")
    assert_same_step(patched_copy(eager, **settings)[0], eager)
    assert not any(steps_in(launches).values())
    assert ops["gated_act"] == activations


def test_a_cache_from_before_they_were_fused_keeps_running(monkeypatch, launches, ops):
    eager = model_of("mixtral")
    patched = copy.deepcopy(eager)
    report = cake_jit.patch(patched)
    for user in ("stacks", "routers"):
        monkeypatch.setattr(f"cake_jit.nn.{user}.forbids_compiling", lambda: True)
    monkeypatch.setattr(prebuilt, "_why_missing", lambda _, uses: f"{uses[0][0]} is not prebuilt")
    assert_same_step(patched, eager)
    assert (launches["moe_rows.sort"], launches["moe_route.fwd"], ops["gated_act"]) == (0, 0, 1)
    assert sorted(report.fallbacks) == ["model.layers.0.mlp.experts", "model.layers.0.mlp.gate"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_as_an_experts_implementation(family, device, launches):
    from cake_jit.integrations.transformers import register

    register()
    eager = model_of(family, device)
    ours = model_of(family, device, experts_implementation="cake_jit")
    ours.load_state_dict(eager.state_dict())
    assert_same_step(ours, eager, rtol=1e-4, atol=1e-6)
    assert launches["moe_rows.sort"] == 1
