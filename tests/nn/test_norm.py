"""`nn.RMSNorm`, and what `patch` takes for an RMSNorm."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from nn.models import assert_near, batches, build, outcome
from torch import nn

import cake_jit
from cake_jit.nn import RMSNorm

BF16, FP32 = torch.bfloat16, torch.float32


def norm(forward, **attributes):
    module = type("Block", (nn.Module,), {"forward": forward})()
    for name, value in ({"weight": nn.Parameter(torch.ones(32)), "eps": 1e-6} | attributes).items():
        setattr(module, name, value)
    return module


def unit(m, x, dim=-1):
    return x * (x.pow(2).mean(dim, keepdim=True) + m.eps).rsqrt()


def usual(m, x):
    return m.weight * unit(m, x.float()).to(x.dtype)


def of_family(family):
    return build(family, rms_norm_eps=1e-3).model.norm


def randomized(module, device="cpu", dtype=FP32):
    torch.manual_seed(0)
    for each in module.parameters():
        nn.init.normal_(each)
    return module.to(device, dtype)


def small_rows(device="cpu", dtype=FP32):
    """In which eps counts."""
    return (torch.randn(4, 16, 32, device=device) / 30).to(dtype).requires_grad_()


def with_gradients(module, x):
    y = module(x)
    return y, torch.autograd.grad(y.sin().sum() / 64, [x, *module.parameters()])


def assert_rounds_alike(found, expected):
    torch.testing.assert_close(found, expected)
    assert (found != expected).float().mean() < 0.01


GENUINE = {
    "eps=0.001, round_before_weight": lambda: of_family("llama"),
    "eps=0.001, weight_offset=1": lambda: of_family("gemma"),
    "eps=0.001": lambda: of_family("olmo2"),
    "eps=0.002": lambda: nn.RMSNorm(32, 2e-3),
    "eps=0.002, no weight": lambda: nn.RMSNorm(32, 2e-3, elementwise_affine=False),
    "eps=1e-06, no weight": lambda: norm(lambda m, x: unit(m, x.float()).type_as(x), weight=None),
}


@pytest.mark.parametrize("how", GENUINE)
def test_a_norm_is_known_by_what_it_does(how, device, norms):
    eager = randomized(GENUINE[how](), device)
    patched, x = copy.deepcopy(eager), small_rows(device)
    assert cake_jit.patch(patched) == cake_jit.PatchReport({"": f"rms_norm, {how}"}, {})
    torch.testing.assert_close(with_gradients(patched, x), with_gradients(eager, x))
    assert_rounds_alike(patched.to(BF16)(x.to(BF16)), eager.to(BF16)(x.to(BF16)))
    assert norms == {"rms_norm": 2}


@pytest.mark.parametrize("autocast", [False, True])
def test_pytorchs_default_eps(autocast, device, norms):
    module, x = nn.RMSNorm(32, device=device, dtype=BF16), small_rows(device, BF16) / 100
    with torch.autocast(device.type, BF16, enabled=autocast):
        expected = module(x)
        assert cake_jit.patch(module).patched
        assert_rounds_alike(module(x), expected)
    assert norms.total() == 1


@pytest.mark.parametrize(
    ("family", "dtype", "weight_dtype", "is_fused"),
    [
        ("llama", BF16, FP32, True),  # which gives FP32
        ("llama", BF16, torch.float16, True),  # likewise
        ("olmo2", BF16, FP32, True),
        ("gemma", FP32, BF16, True),
        ("llama", torch.float64, torch.float64, False),
    ],
)
def test_the_result_keeps_its_dtype(family, dtype, weight_dtype, is_fused, norms):
    module, x = randomized(of_family(family), dtype=weight_dtype), small_rows(dtype=dtype)
    expected = module(x)
    assert cake_jit.patch(module).patched
    (torch.testing.assert_close if dtype == FP32 else assert_rounds_alike)(module(x), expected)
    assert norms.total() == is_fused


@pytest.mark.parametrize("weights", ["fp32", "bf16 with fp32 norms"])
def test_every_norm_runs_under_autocast(weights, device, norms):
    eager = build("qwen3", device, FP32 if weights == "fp32" else BF16, num_hidden_layers=2)
    for name, module in eager.named_modules():
        if name.endswith("norm"):
            randomized(module, device)
    patched, (tokens,) = copy.deepcopy(eager), batches(device)
    report = cake_jit.patch(patched, mlp=False, strict=True)
    with torch.autocast(device.type, BF16):
        found, expected = outcome(patched, tokens), outcome(eager, tokens)
    assert norms.total() == sum(name.endswith("norm") for name in report.patched) == 9
    assert_near(found, expected, 4 * 2**-8)


def test_a_norm_that_autocast_widens(monkeypatch, norms):
    """Some versions of torch do so on some devices."""
    monkeypatch.setattr("cake_jit.nn.norm_patch._WIDENS_RMS_NORM", ("cpu",))
    module, x = randomized(nn.RMSNorm(32, 1e-3), dtype=BF16), small_rows(dtype=BF16)
    assert cake_jit.patch(module).patched
    with torch.autocast("cpu", BF16):
        found = module(x)
    torch.testing.assert_close(found, F.rms_norm(x.float(), [32], module.weight.float(), 1e-3))
    assert norms == {"rms_norm": 1}


def test_a_norm_that_computes_in_16_bits_keeps_doing_so(norms):
    module, x = randomized(norm(lambda m, x: m.weight * unit(m, x)), dtype=BF16), small_rows()
    expected = module(x.to(BF16))
    assert "not in bf16 or fp16" in cake_jit.patch(module).patched[""]
    assert module(x.to(BF16)).equal(expected)
    assert not norms


def test_a_subclass_of_tensor_is_left_to_the_module(norms):
    class Marked(torch.Tensor):
        pass

    module = norm(usual)
    assert cake_jit.patch(module).patched
    assert type(module(small_rows().as_subclass(Marked))) is Marked
    assert not norms


def eps_outside(m, x):
    return m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps)


NO_FIT = "not an RMSNorm's"
LOOK_ALIKES = {
    "a median": (norm(lambda m, x: usual(m, x - x.median(-1, keepdim=True)[0])), "uses median"),
    "a stopped mean": (norm(lambda m, x: usual(m, x - x.mean(-1, True).detach())), "uses detach"),
    "an unused gate": (norm(lambda m, x, gate=None: usual(m, x)), "not those of a norm"),
    "a sigmoid gate": (norm(lambda m, x, z: usual(m, x) * z.sigmoid()), "not those of a norm"),
    "our LayerNorm": (cake_jit.nn.LayerNorm(32), "its own settings"),
    "its own gate": (norm(lambda m, x: usual(m, x) * F.silu(x)), "uses silu"),
    "groups": (norm(lambda m, x: unit(m, x.unflatten(-1, (2, -1))).flatten(-2)), "uses unflatten"),
    "two dimensions": (nn.RMSNorm((4, 8)), r"over \[4, 8\]"),
    "another dimension": (norm(lambda m, x: m.weight * unit(m, x, dim=1)), NO_FIT),
    "eps outside the root": (norm(eps_outside), NO_FIT),
    "a constant bias": (norm(lambda m, x: usual(m, x) + 1e-4), NO_FIT),
    "a factor": (norm(lambda m, x: usual(m, x) * 1.0001), NO_FIT),
    "an unused weight": (norm(lambda m, x: unit(m, x)), NO_FIT),
    "a changed input": (norm(lambda m, x: x.mul_(unit(m, x) / x) * m.weight), NO_FIT),
    "a stopped gradient": (norm(lambda m, x: usual(m, x.detach())), "uses detach"),
    "our own module": (RMSNorm(32), "its own settings"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    module, why = LOOK_ALIKES[name]
    before, report = dict(vars(module)), cake_jit.patch(module)
    assert not report.patched
    assert re.search(why, report.skipped[""])
    assert vars(module) == before


def test_a_norm_is_patched_before_it_has_weights(norms):
    source, x = randomized(norm(usual)), small_rows()
    with torch.device("meta"):
        module = norm(usual)
        assert not cake_jit.patch(module, norm=False).patched
        assert cake_jit.patch(module).patched
    module.load_state_dict(source.state_dict(), assign=True)
    torch.testing.assert_close(module(x=x), source(x))
    assert norms == {"rms_norm": 1}


@pytest.mark.parametrize(
    ("family", "keywords"),
    [("llama", {"round_before_weight": True}), ("gemma", {"weight_offset": 1.0}), ("olmo2", {})],
)
def test_our_module_stands_in_for_a_models(family, keywords, device, norms):
    theirs, ours = of_family(family).to(device), RMSNorm(32, 1e-3, **keywords, device=device)
    assert ours.weight.equal(theirs.weight)
    ours.load_state_dict(randomized(theirs, device).state_dict())
    x = small_rows(device)
    torch.testing.assert_close(with_gradients(ours, x), with_gradients(theirs, x))
    assert_rounds_alike(ours.to(BF16)(x.to(BF16)), theirs.to(BF16)(x.to(BF16)))
    assert norms == {"rms_norm": 2}


def test_our_module_in_float64_and_with_no_weight():
    module, x = RMSNorm(32, 1e-3, elementwise_affine=False), small_rows(dtype=torch.float64)
    torch.testing.assert_close(module(x), F.rms_norm(x, [32], eps=1e-3))
    assert (repr(module), module.state_dict()) == ("RMSNorm(32, eps=0.001, no weight)", {})
    with pytest.raises(ValueError, match=r"\[\.\.\., 32\]"):
        module(x[..., :8])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"width": (8,)}, TypeError, "width must be an integer, got tuple"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"round_before_weight": 2}, TypeError, "round_before_weight must be True or False"),
        ({"elementwise_affine": False, "weight_offset": 1}, ValueError, "needs a weight"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        RMSNorm(**{"width": 8} | keywords)


def test_the_module_refuses_integers():
    with pytest.raises(TypeError, match=r"floating-point dtype, got torch\.int64"):
        cake_jit.nn.RMSNorm(8)(torch.full((2, 8), 3))
