"""A layer's checks are made once for each kind of call, and nothing that changes is missed."""

import pytest
import torch
from nn.models import assert_same_step, batches, build, loss_of, outcome
from torch.utils.checkpoint import checkpoint

import cake_jit
from cake_jit.nn.norm_patch import NormPatch


def pair(layers=2):
    """An unpatched model, and a patched one that has taken a step."""
    eager, patched = (build("qwen3", use_cache=False, num_hidden_layers=layers) for _ in range(2))
    report = cake_jit.patch(patched)
    assert_same_step(patched, eager)
    return eager, patched, report


def test_a_new_shape_is_checked_once_for_all_layers(monkeypatch, launches):
    _, patched, _ = pair(4)
    fitted, fit = [], NormPatch.fit
    monkeypatch.setattr(NormPatch, "fit", lambda *args: fitted.append(args[1]) or fit(*args))
    first, tokens = patched.model.layers[0], batches("cpu")[0][:, :5]
    loss_of(patched, tokens)
    assert set(fitted) <= set(first.modules())
    fitted.clear()
    loss_of(patched, tokens)
    assert fitted == [first.input_layernorm]  # the only one that nothing is joined to


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_the_long_way_gives_the_same_bits(family, device):
    model = build(family, device, num_hidden_layers=2).bfloat16()
    cake_jit.patch(model, strict=True)
    repeated = outcome(model, batches(device)[0])
    with torch.overrides.BaseTorchFunctionMode():
        torch.testing.assert_close(outcome(model, batches(device)[0]), repeated, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["post_attention_layernorm", "self_attn.k_norm"])
def test_a_hook_that_comes_later_runs(name):
    eager, patched, report = pair()
    for model in (eager, patched):
        model.model.layers[1].get_submodule(name).register_forward_hook(lambda *args: args[2] * 2)
    assert_same_step(patched, eager)
    assert any("hook" in each for each in report.fallbacks.values())


def test_weights_may_be_exchanged_frozen_and_cast():
    eager, patched, _ = pair()
    for model in (eager, patched):
        layer = model.model.layers[1]
        layer.self_attn.q_norm.weight = torch.nn.Parameter(layer.self_attn.q_norm.weight * 3)
        layer.post_attention_layernorm.requires_grad_(False)
    assert_same_step(patched, eager)
    assert_same_step(patched.double(), eager.double())


def test_a_recomputation_may_go_the_long_way():
    eager, patched, _ = pair()
    tokens = batches("cpu")[0]
    loss = checkpoint(loss_of, patched, tokens, use_reentrant=False)
    with torch.autograd.profiler.profile():
        found = torch.autograd.grad(loss, list(patched.parameters()))
    expected = torch.autograd.grad(loss_of(eager, tokens), list(eager.parameters()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
