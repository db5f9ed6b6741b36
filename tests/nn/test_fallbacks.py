"""A patched module that cannot run as reported gives the right result, and says so."""

import contextlib

import pytest
import torch
from nn.models import assert_same_step, attributes, batches, build, loss_of, outcome, pair
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import cake_jit
from cake_jit.nn import plain
from cake_jit.routing import devices

MLP = "model.layers.0.mlp"
(TOKENS,) = batches("cpu")


def watch(layer):
    return layer.register_forward_hook(lambda *_: None)


def test_a_cause_is_logged_once_and_reported_for_each_module(caplog, ops):
    model = build(num_hidden_layers=3)
    caplog.clear()  # of what other libraries say when they are imported
    report = cake_jit.patch(model, recompute=True)
    loss_of(model, TOKENS)
    assert (report.fallbacks, caplog.records) == ({}, [])

    for layer in model.model.layers[:2]:
        watch(layer.mlp.up_proj)
    for _ in range(2):
        loss_of(model, TOKENS)
    why = (
        "its up_proj has a hook or a replaced forward, so its layers are called, without recompute"
    )
    assert report.fallbacks == {MLP: why, "model.layers.1.mlp": why}
    assert caplog.messages == [f"{MLP} falls back: {why}"]
    assert repr(report).endswith(f"Fallbacks in 2 modules\n  model.layers.*.mlp (2): {why}")
    assert ops == {"gated_mlp": 5, "gated_act": 4}


def test_strict_raises_at_the_call(ops):
    model = build()
    cake_jit.patch(model, strict=True)
    hook = watch(model.get_submodule(MLP).up_proj)
    with pytest.raises(cake_jit.CakeJitError, match=f"{MLP} would fall back.*has a hook"):
        loss_of(model, TOKENS)
    hook.remove()
    loss_of(model, TOKENS)
    assert ops == {"gated_mlp": 1}


@pytest.mark.parametrize(
    ("make", "settings", "name", "why"),
    [
        (lambda: build("mixtral"), {"recompute": True}, f"{MLP}.experts", "without recompute"),
        (lambda: build().model, {"loss": True}, "", "without loss=True"),
    ],
)
def test_a_setting_that_cannot_hold_is_known_at_once(make, settings, name, why):
    model = make()
    before = attributes(model)
    with pytest.raises(cake_jit.CakeJitError, match=why):
        cake_jit.patch(model, strict=True, **settings)
    assert attributes(model) == before
    assert why in cake_jit.patch(model, **settings).fallbacks[name]


def test_a_forward_that_is_replaced_later_is_noted_and_a_wrapped_one_is_not():
    model = build()
    report, forward = cake_jit.patch(model), model.model.norm.forward
    model.model.norm.forward = lambda x: forward(x)
    assert report.fallbacks == {}
    model.get_submodule(MLP).forward = lambda x: x
    assert list(report.fallbacks) == [MLP]
    assert "replaced after patch" in report.fallbacks[MLP]


def test_training_without_the_fused_loss_is_noted(losses):
    model = build()
    report = cake_jit.patch(model, loss=True)
    with torch.no_grad():
        model(TOKENS), model.model(TOKENS)
    loss_of(model, TOKENS)
    assert (report.fallbacks, losses.total()) == ({}, 1)
    model(TOKENS)
    assert "without being given labels" in report.fallbacks[""]
    model.model(TOKENS)
    assert "its body is trained without its forward" in report.fallbacks[""]


def test_torch_func_runs_the_modules_own_code(ops, norms):
    eager, patched = (build(attn_implementation="eager") for _ in range(2))
    report = cake_jit.patch(patched, loss=True)

    def gradients(model):
        def loss(weights, tokens):
            return torch.func.functional_call(model, weights, tokens, {"labels": tokens}).loss

        weights = {name: each.detach() for name, each in model.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))
        return torch.func.grad(loss)(weights, TOKENS), per_sample(weights, TOKENS[:, None])

    torch.testing.assert_close(gradients(patched), gradients(eager), rtol=0, atol=0)
    assert (ops, norms) == ({}, {})
    silent = {"model", "model.embed_tokens", "model.layers.0"}
    assert report.fallbacks.keys() == report.patched.keys() - silent
    assert all("torch.func" in why for why in report.fallbacks.values())


@pytest.fixture
def mock_gpu(monkeypatch):
    def become(capability, hip=None, cuda="13.0"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setattr(plain, "_supported", set())
    monkeypatch.setattr(devices, "_gpu", devices._gpu.__wrapped__)
    return become


def fake_block():
    """An MLP and a norm, whose tensors claim to be on a GPU."""
    layer = build().model.layers[0]
    block = nn.Sequential(layer.mlp, layer.input_layernorm)
    with FakeTensorMode():
        for module in block.modules():
            for name, each in module._parameters.items():
                module._parameters[name] = torch.empty(each.shape, device="cuda:0")
        return block, torch.empty(3, 32, device="cuda:0")


@pytest.mark.parametrize(
    ("gpu", "why"),
    [(((7, 5),), "is sm_75"), (((9, 4), "7.0"), "ROCm"), (((19, 0),), "upgrade cake_jit")],
)
def test_a_gpu_with_no_kernels_runs_the_modules_own_code(gpu, why, mock_gpu, caplog, ops, norms):
    block, x = fake_block()
    mock_gpu(*gpu)
    report = cake_jit.patch(block)
    with x.fake_mode:
        assert block(x).shape == x.shape
    assert (ops, norms, list(report.fallbacks)) == ({}, {}, ["0", "1"])
    assert [why in message for message in caplog.messages] == [True]


def test_fp8_with_an_old_cublas_fails_at_patch(mock_gpu):
    block, _ = fake_block()
    mock_gpu((9, 0), cuda="12.8")
    with pytest.raises(cake_jit.ToolchainError, match=r"needs cuBLAS 12\.9"):
        cake_jit.patch(block, precision="fp8")


@pytest.mark.parametrize(
    ("in_forward", "in_backward", "op"),
    [
        (watch, None, "gated_act"),
        (lambda _: FlopCounterMode(display=False), None, "gated_act"),
        (None, watch, "gated_mlp"),
    ],
)
def test_a_recomputation_takes_the_path_of_its_forward(in_forward, in_backward, op, ops):
    eager, patched = pair()
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    layer = patched.get_submodule(MLP).down_proj
    with (in_forward or contextlib.nullcontext)(layer):
        loss = loss_of(patched, TOKENS)
    with (in_backward or contextlib.nullcontext)(layer):
        loss.backward()
    grads = {name: each.grad for name, each in patched.named_parameters()}
    torch.testing.assert_close({"loss": loss, **grads}, outcome(eager, TOKENS))
    assert ops == {op: 2}


def test_a_dropout_that_starts_later_is_applied(ops):
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(32, 8), nn.Linear(32, 8), nn.Linear(8, 32)
            self.dropout = nn.Dropout(0)

        def forward(self, x):
            return self.down(self.dropout(nn.functional.silu(self.gate(x)) * self.up(x)))

    eager, patched = build(), build()
    for model in (eager, patched):
        torch.manual_seed(0)
        model.model.layers[0].mlp = Mlp()
    report = cake_jit.patch(patched)
    for rate in (0, 0.5):
        for model in (eager, patched):
            model.get_submodule(MLP).dropout.p = rate
        assert_same_step(patched, eager)
        assert ops == {"gated_mlp": 1}
    assert "its dropout now drops values" in report.fallbacks[MLP]
