"""`gated_act`'s values and gradients, against float64, eager PyTorch and transformers."""

import importlib
import importlib.util
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from calls import GPT_OSS, Case
from support import assert_same_values, needs, relative_error

from cake_jit import Activation, gated_act

FUNCTIONS = {"silu": F.silu, "gelu_tanh": lambda g: F.gelu(g, approximate="tanh"), "gelu": F.gelu}
ACTIVATIONS = [
    *map(Activation, FUNCTIONS),
    GPT_OSS,
    Activation(limit=10),
    Activation(gate_scale=0.3),
]
ACTIVATIONS += [Activation("gelu", gate_scale=-1.5, limit=2, up_offset=0.5)]


def eager(gate, up, by):
    g = gate * by.gate_scale
    if by.limit is not None:
        g, up = g.clamp(max=by.limit), up.clamp(-by.limit, by.limit)
    act = FUNCTIONS[by.kind](g) if by.alpha == 1 else g * torch.sigmoid(g * by.alpha)
    return act * (up + by.up_offset if by.up_offset else up)


def with_gradients(function, inputs, grad):
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).view(64, -1)


@pytest.mark.parametrize("by", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize(("spread", "centre"), [(1e-3, 0), (1, 0), (6, 0), (0.5, -2)])
def test_fp32_is_within_1e_5_of_float64(device, by, spread, centre):
    torch.manual_seed(0)
    gate, up, grad = torch.randn(3, 50, 431, device=device)
    inputs = (gate * spread + centre, up * 4, torch.rand(50, 1, device=device))
    ours = with_gradients(
        lambda g, u, w: gated_act(g, u, activation=by, row_weights=w), inputs, grad
    )
    exact = with_gradients(lambda g, u, w: eager(g, u, by) * w, [t.double() for t in inputs], grad)
    assert max(map(relative_error, ours, exact)) < 1e-5


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_gate(device, kind, dtype):
    gate = every_value(dtype, device)
    ones = torch.ones_like(gate)
    keywords = {"up": ones, "activation": kind}
    Case("gated_act", gate, keywords).check()
    Case("gated_act_backward", gate, keywords | {"grad_output": ones}).check()

    ours = with_gradients(lambda g: gated_act(g, **keywords), [gate], ones)
    exact = with_gradients(FUNCTIONS[kind], [gate.double()], ones)
    for actual, wanted in zip(ours, exact, strict=True):
        allowed = wanted.abs() * torch.finfo(dtype).eps * 0.501 + 2e-7  # half a step
        assert ((actual - wanted).abs() <= allowed)[gate.isfinite()].all()


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_fp32_gates_of_every_magnitude(device, kind):
    torch.manual_seed(0)
    count = 2**22 if device.type == "cuda" else 2**16
    gate = torch.randint(-(2**31), 2**31, (count,), device=device).int().view(torch.float32)
    gate = torch.stack(
        [gate, torch.randn_like(gate) * 5, torch.linspace(-90, -85, count).to(device)]
    )
    keywords = {"up": torch.ones_like(gate), "activation": kind}
    Case("gated_act", gate, keywords).check()
    Case("gated_act_backward", gate, keywords | {"grad_output": keywords["up"]}).check()


def test_match_eager_gives_eagers_bits_for_bf16_silu(device):
    gate = every_value(torch.bfloat16, device)
    up = torch.randn_like(gate)
    assert_same_values(gated_act(gate, up, match_eager=True), F.silu(gate) * up)
    assert (gated_act(gate, up) != F.silu(gate) * up)[gate.isfinite()].any()


@pytest.mark.parametrize("by", ACTIVATIONS[:6], ids=repr)
def test_match_eager_rounds_where_eager_does(device, by):
    torch.manual_seed(0)
    gate, up, grad = torch.randn(3, 64, 1024, device=device).bfloat16()
    inputs = (gate, up * 4)
    ours = with_gradients(
        lambda g, u: gated_act(g, u, activation=by, match_eager=True), inputs, grad
    )
    theirs = with_gradients(lambda g, u: eager(g, u, by), inputs, grad)
    differing = [(a != b).float().mean().item() for a, b in zip(ours, theirs, strict=True)]
    if by.alpha != 1:
        del differing[1]  # eager rounds that gradient five times more
    assert max(differing) < 2e-3  # without match_eager, about a quarter


def test_the_edges_of_a_clamp(device):
    values = torch.tensor([-8, -7, 0.5, 7, 7.5, torch.inf, torch.nan], device=device)
    inputs = torch.cartesian_prod(values, values).t().contiguous()
    for by in (GPT_OSS, Activation(gate_scale=2)):
        ours = with_gradients(
            lambda g, u, by=by: gated_act(g, u, activation=by), inputs, torch.ones_like(inputs[0])
        )
        theirs = with_gradients(
            lambda g, u, by=by: eager(g, u, by), inputs, torch.ones_like(inputs[0])
        )
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_negative_zero_survives_a_zero_offset(device):
    x = torch.tensor([1.0, -0.0], device=device)
    assert gated_act(x, activation=Activation(limit=10)).signbit().all()


def modeling(name):
    needs(importlib.util.find_spec("transformers"), "transformers")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def between_the_projections(name, class_name, **config):
    """The class's own `forward`, with projections that only pick out gate and up."""
    sizes = {"hidden_size": 2, "intermediate_size": 2, "mlp_bias": False, "mlp_dropout": 0}
    mlp = getattr(modeling(name), class_name)(SimpleNamespace(**sizes, **config))
    stand_ins = {"gate_proj": lambda x: x.chunk(2, -1)[0], "up_proj": lambda x: x.chunk(2, -1)[1]}
    for child in dict(mlp.named_children()):
        if child.endswith("proj") or child in ("Wi", "Wo"):
            delattr(mlp, child)
            setattr(mlp, child, stand_ins.get(child, lambda x: x))
    return mlp


def apply_gate(name, class_name, **attributes):
    method = getattr(modeling(name), class_name)._apply_gate
    return lambda x: method(SimpleNamespace(**attributes), x)


MODELS = {
    "Llama": (
        lambda: between_the_projections("llama", "LlamaMLP", hidden_act="silu"),
        {"activation": "swish"},
    ),
    "Gemma 2": (
        lambda: between_the_projections(
            "gemma2", "Gemma2MLP", hidden_activation="gelu_pytorch_tanh"
        ),
        {"activation": "gelu_pytorch_tanh"},
    ),
    "ModernBERT": (
        lambda: between_the_projections("modernbert", "ModernBertMLP", hidden_activation="gelu"),
        {"activation": "gelu"},
    ),
    "Falcon-H1": (
        lambda: between_the_projections(
            "falcon_h1", "FalconH1MLP", hidden_act="silu", mlp_multipliers=(0.44, 1)
        ),
        {"activation": Activation(gate_scale=0.44)},
    ),
    "gpt-oss": (
        lambda: apply_gate("gpt_oss", "GptOssExperts", alpha=1.702, limit=7.0),
        {"activation": GPT_OSS, "interleaved": True},
    ),
    "DeepSeek-V4": (
        lambda: apply_gate("deepseek_v4", "DeepseekV4Experts", act_fn=F.silu, limit=10.0),
        {"activation": Activation(limit=10)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_own_code_agrees(device, name):
    make, keywords = MODELS[name]
    theirs = make()
    torch.manual_seed(0)
    x, grad = torch.randn(4, 16, 512, device=device) * 5, torch.randn(4, 16, 256, device=device)
    ours = with_gradients(lambda x: gated_act(x, **keywords), [x], grad)
    assert max(map(relative_error, ours, with_gradients(theirs, [x.double()], grad))) < 1e-5

    x = (x / 5).bfloat16()
    assert (gated_act(x, match_eager=True, **keywords) != theirs(x)).float().mean() < 2e-3
