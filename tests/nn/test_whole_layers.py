"""RoPE, residual additions, LayerNorm, gated norms and plain activations in real models."""

import copy
import pickle
import sys

import pytest
import torch
from nn.models import (
    EXPERTS,
    assert_same_step,
    batches,
    build,
    outcome,
    transformers,
)
from processes import run
from support import ROOT
from torch import nn

import cake_jit

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 2, "first_k_dense_replace": 2, "head_dim": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
HYBRID |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 4}
MAMBA |= {"chunk_size": 8, "layers_block_type": ["mamba", "mlp"]}
PER_LAYER = {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8}

# What a training step of two layers launches in forward, but for the gated MLPs.
JOINED = {"rms_norm.fwd": 1, "rms_norm.add_fwd": 4}
LAYER_NORMS = {"rms_norm.layer_fwd": 1, "rms_norm.add_layer_fwd": 4, "gated_act.fwd": 2}
PARALLEL = {"rms_norm.layer_fwd": 1, "rms_norm.add_layer_fwd": 2, "rope.fwd": 2}
MODELS = {
    "llama": ({}, JOINED | {"rope.fwd": 2}),
    "llama4_text": (EXPERTS | {"use_qk_norm": False}, JOINED | {"rope.fwd": 2, "moe_route.fwd": 2}),
    "qwen3": ({}, JOINED | {"rope.norm_fwd": 2}),
    "qwen3_5_text": (HYBRID, JOINED | {"rope.norm_fwd": 1, "rms_norm.gated_fwd": 1}),
    "gemma3_text": ({}, JOINED | {"rms_norm.fwd": 5, "rope.norm_fwd": 2}),
    "gemma4_text": (PER_LAYER, {"rms_norm.fwd": 12, "rms_norm.add_fwd": 2, "rope.norm_fwd": 4}),
    "olmo": ({}, PARALLEL | {"rms_norm.add_layer_fwd": 4}),
    "olmo2": ({}, {"rms_norm.fwd": 9, "rope.fwd": 2}),
    "glm4": ({}, JOINED | {"rms_norm.fwd": 5, "rope.fwd": 2}),
    "phi": ({}, PARALLEL | {"gated_act.fwd": 2}),
    "phi3": ({"partial_rotary_factor": 0.5}, JOINED | {"rope.fwd": 2}),
    "cohere": ({}, PARALLEL),
    "nemotron": ({}, LAYER_NORMS | {"rope.fwd": 2}),
    "nemotron_h": (MAMBA, {"rms_norm.fwd": 1, "rms_norm.add_fwd": 2, "rms_norm.gated_fwd": 1}),
    "gpt_oss": (EXPERTS, JOINED | {"rope.fwd": 2, "moe_route.fwd": 2}),
    "deepseek_v2": (LATENT, JOINED | {"rms_norm.fwd": 5, "rope.fwd": 2}),
    "deepseek_v3": (LATENT, JOINED | {"rms_norm.fwd": 5, "rope.fwd": 2}),
    "gpt2": ({}, LAYER_NORMS | {"rms_norm.layer_fwd": 3, "rms_norm.add_layer_fwd": 2}),
}


def two_layers(family="qwen3", device="cpu", dtype=torch.float32):
    """A model whose norms are not all ones, and a patched copy with its report."""
    eager = build(family, device, dtype, num_hidden_layers=2, use_cache=False, **MODELS[family][0])
    with torch.no_grad():
        for name, each in eager.named_parameters():
            if "norm" in name or "ln_" in name:
                each += torch.randn_like(each) / 4
    patched = copy.deepcopy(eager)
    return eager, patched, cake_jit.patch(patched)


def forwards(launches, *leaving_out):
    return {k: n for k, n in launches.items() if k.endswith("fwd") and k not in leaving_out}


@pytest.mark.parametrize("family", MODELS)
def test_a_step_is_the_same_and_runs_these_kernels(family, device, launches):
    eager, patched, report = two_layers(family, device)
    assert_same_step(patched, eager, rtol=1e-3, atol=1e-5)
    expected = MODELS[family][1]
    assert forwards(launches, *{"gated_act.fwd"} - expected.keys()) == expected
    assert not report.fallbacks
    assert patched.state_dict().keys() == eager.state_dict().keys()


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron", "nemotron_h", "olmo2", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_near_to_fp32_as_eager_is(family, autocast, device):
    exact = two_layers(family, device)[0].eval()
    eager = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    report, (tokens,) = cake_jit.patch(patched := copy.deepcopy(eager)), batches(device)

    def grads(model, autocast=autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return torch.cat([each.flatten() for each in outcome(model, tokens).values()])

    errors = [(grads(each) - grads(exact, False)).norm() for each in (patched, eager)]
    assert errors[0] < 1.5 * errors[1]
    assert not report.fallbacks or (family == "nemotron" and autocast)  # its norm casts by itself


def test_backward_adds_each_residuals_gradient_inside_a_norm(launches):
    _, patched, _ = two_layers()
    outcome(patched, batches("cpu")[0])
    assert (launches["rms_norm.add_bwd"], launches["rms_norm.bwd"]) == (4, 1)


def test_no_other_model_changes(launches):
    modeling = transformers.models.qwen3.modeling_qwen3
    before = dict(vars(modeling)), dict(vars(modeling.Qwen3Attention))
    eager, patched, _ = two_layers()
    assert before == (vars(modeling), dict(vars(modeling.Qwen3Attention)))
    cake_jit.unpatch(patched)
    assert_same_step(patched, eager, rtol=0, atol=0)
    assert not launches


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_as_fused(duplicate, launches):
    eager, patched, _ = two_layers()
    twin = duplicate(patched)
    patched.to("meta")
    assert_same_step(twin, eager)
    assert forwards(launches, "gated_act.fwd") == MODELS["qwen3"][1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    eager, patched, report = two_layers()
    for model in (eager, patched):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.model.layers[1].gradient_checkpointing = False
    assert_same_step(patched.train(), eager.train())
    assert not report.fallbacks


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_between_layers_is_seen(mode, launches):
    class Steered(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.layers, self.angles = body.layers, body.rotary_emb

        def forward(self, x):
            angles = self.angles(x, torch.arange(x.shape[1])[None])
            for layer in self.layers:
                x = layer(x, position_embeddings=angles)
                x[:, 0] += 1
            return x

    eager = Steered(two_layers()[0].model)
    cake_jit.patch(patched := copy.deepcopy(eager))
    with mode():
        torch.testing.assert_close(*(each(torch.ones(1, 3, 32)) for each in (patched, eager)))
    assert launches["rms_norm.add_fwd"] == 3


def test_a_layer_that_is_called_alone_leaves_nothing_behind(launches):
    body = two_layers()[1].model
    x = torch.ones(1, 3, 32)
    body.layers[0](x, position_embeddings=body.rotary_emb(x, torch.arange(3)[None]))
    assert launches["rms_norm.add_fwd"] == 1


@pytest.mark.parametrize(
    "name", ["self_attn.k_norm", "post_attention_layernorm", "input_layernorm"]
)
def test_a_hook_on_a_joined_norm_runs_and_is_reported(name):
    eager, patched, report = two_layers()
    for model in (eager, patched):
        norm = model.model.layers[1].get_submodule(name)
        norm.register_forward_hook(lambda _, x, y: y * y.shape[1])
    assert_same_step(patched, eager)
    assert ["has a hook" in why for why in report.fallbacks.values()] == [True]


def test_hidden_states_are_the_layers_results():
    *models, _ = two_layers()
    (tokens,) = batches("cpu")
    torch.testing.assert_close(
        *(m(tokens, output_hidden_states=True).hidden_states for m in models)
    )


def test_a_layer_may_be_given_a_subclass_as_by_fsdp2(launches):
    eager, patched, report = two_layers()
    patched.gradient_checkpointing_enable()
    for layer in patched.model.layers:
        layer.__class__ = type("Sharded", (type(layer),), {})
    assert_same_step(patched, eager)
    assert (report.fallbacks, launches["rms_norm.add_fwd"]) == ({}, 4)  # each is recomputed


def test_what_is_exchanged_in_the_modeling_file_later_runs(monkeypatch):
    eager, patched, report = two_layers()
    modeling = transformers.models.qwen3.modeling_qwen3
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k))
    monkeypatch.setattr(modeling.Qwen3DecoderLayer, "forward", lambda _, x, **__: 2 * x)
    assert_same_step(patched, eager)
    assert "another forward" in report.fallbacks["model.layers.0"]
    monkeypatch.undo()
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k))
    assert_same_step(patched, eager)
    assert "was exchanged" in report.fallbacks["model.layers.0.self_attn"]


def test_angles_that_are_learned_get_their_gradient():
    eager, patched, report = two_layers()
    for model in (eager, patched):
        model.scale = nn.Parameter(torch.tensor(0.9))
        model.model.rotary_emb.register_forward_hook(
            lambda _, x, y, m=model: (y[0] * m.scale, y[1])
        )
    assert_same_step(patched, eager)
    assert "require grad" in report.fallbacks["model.layers.0.self_attn"]


def halves(q, k, cos, sin):
    def turn(x):
        return x * cos[:, None] + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin[:, None]

    return turn(q), turn(k)


def backwards(q, k, cos, sin):
    return halves(q, k, cos, -sin)


def clamped(q, k, cos, sin):
    return halves(q.clamp(-1e4, 1e4), k, cos, sin)


def stopped(q, k, cos, sin):
    return halves(q, k.detach() + 0 * k, cos, sin)


def scaled_in_place(q, k, cos, sin):
    return halves(q.mul_(1), k, cos, sin)


chosen = halves


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(16), nn.RMSNorm(16)

    def forward(self, x, cos, sin):
        q = self.q_norm(x).transpose(1, 2)
        k = self.k_norm(x + 1).transpose(1, 2)
        kept = k
        q, k = chosen(q, k, cos, sin)
        return q, k, kept


def test_a_norm_whose_result_is_also_kept_stays_apart(launches):
    module, inputs = Attention(), (torch.randn(2, 5, 3, 16), *torch.randn(2, 2, 5, 16))
    expected = module(*inputs)
    assert cake_jit.patch(module).patched[""] == "rope"
    torch.testing.assert_close(module(*inputs), expected)
    assert launches == {"rms_norm.fwd": 2, "rope.fwd": 1}


@pytest.mark.parametrize("function", [backwards, clamped, stopped, scaled_in_place])
def test_another_rotation_is_left_alone(function, monkeypatch):
    monkeypatch.setitem(globals(), "chosen", function)
    assert cake_jit.patch(Attention()).skipped == {"": "its rotation is none that rope computes"}


def test_source_that_is_not_what_runs_is_left_alone(tmp_path):
    text = "def forward(self, x):\n    return x + self.norm(x)\n"
    (file := tmp_path / "layer.py").write_text(text.replace("x + ", "2 * x + "))
    exec(compile(text, str(file), "exec"), names := {})
    layer = type("Layer", (nn.Module,), {"forward": names["forward"]})()
    layer.norm = nn.RMSNorm(8)
    assert "is not what runs" in cake_jit.patch(layer).skipped[""]


def test_our_layer_norm_stands_in_for_pytorchs(device, launches):
    theirs, ours = nn.LayerNorm(40, device=device), cake_jit.nn.LayerNorm(40, device=device)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict({n: nn.init.normal_(t) for n, t in theirs.state_dict().items()})
    x = torch.randn(3, 40, device=device)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.double()(x.double()), theirs.double()(x.double()))
    assert launches == {"rms_norm.layer_fwd": 1}


@pytest.mark.slow
def test_the_script_says_what_is_left():
    script = [sys.executable, ROOT / "scripts/coverage_of_patch.py", "--run", "qwen3", "nanochat"]
    assert run(*script).stdout.splitlines() == [
        "nanochat: RoPE, NanoChatAttention: its rotation is none that rope computes",
        "2 tried, 2 were run, 1 keep some RoPE, 0 get nothing",
    ]
