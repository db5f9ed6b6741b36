"""What `patch` skips in an FP8 checkpoint, and what falls back."""

import functools

import pytest
import torch
from nn.conftest import count_calls
from nn.fp8_checks import EXPERTS, LAYER, Q_PROJ, assert_as_unpatched, distance, doubling_input
from nn.fp8_models import finegrained_fp8, fp8_model, logits_of, patched_fp8_model, unpatched
from nn.models import build
from torch import nn

import cake_jit
from cake_jit.nn import prebuilt
from cake_jit.nn.fp8 import experts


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


@torch.no_grad()
def test_without_fp8_weights_experts_stay_as_they_are():
    assert EXPERTS not in cake_jit.patch(fp8_model("qwen3_moe"), fp8_weights=False).patched
    model, _ = patched_fp8_model("qwen3_moe")
    cake_jit.patch(model, fp8_weights=False)
    assert_as_unpatched(model)


@torch.no_grad()
def test_a_weight_may_be_dequantized_later():
    model, report = patched_fp8_model("qwen3")
    layer = model.get_submodule(Q_PROJ)
    layer.weight = nn.Parameter(layer.weight.float() / 2000)
    del layer.weight_scale_inv
    assert_as_unpatched(model)
    assert report.fallbacks[Q_PROJ].startswith("its weight is now torch.float32")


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
