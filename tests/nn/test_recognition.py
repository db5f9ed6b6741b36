"""What `patch` takes for a gated MLP, and what it leaves alone. None of it needs transformers."""

import copy
import random
import re
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from processes import python
from torch import nn

import cake_jit


def mlp(forward, merged=False, **attributes):
    """A module of a new class, whose layers have names that no model uses."""
    module = type("Block", (nn.Module,), {"forward": forward})()
    inner = {"both": 24} if merged else {"a": 12, "b": 12}
    for name, width in inner.items():
        module.add_module(name, nn.Linear(8, width))
    module.out, module.act = nn.Linear(12, 8), nn.SiLU()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def inner(m, x):
    return m.act(m.a(x)) * m.b(x)


def swiglu(m, x):
    return m.out(inner(m, x))


def halves(gating, dim=-1):
    return mlp(lambda m, x: m.out(gating(*m.both(x).chunk(2, dim))), merged=True)


def alternating(m, x):
    both = m.both(x)
    return m.out(F.silu(both[..., ::2]) * both[..., 1::2])


def tanh_gelu(g):
    return 0.5 * g * (1 + torch.tanh(0.7978845608 * (g + 0.044715 * g**3)))


def clamped(g, u):
    g = g.clamp(max=0.5)
    return (u.clamp(-0.5, 0.5) + 1) * (g * torch.sigmoid(1.702 * g))


GENUINE = {
    "gated_mlp, silu": mlp(swiglu, act=nn.SiLU(inplace=True)),
    "gated_mlp, gelu_tanh": mlp(lambda m, x: m.out(m.a(x) * tanh_gelu(m.b(x)))),
    "gated_mlp, gelu": halves(lambda g, u: u * F.gelu(g)),
    "gated_mlp, silu, times 3": mlp(lambda m, x: 3 * swiglu(m, x)),
    "gated_mlp, silu(alpha=1.702, limit=0.5, up_offset=1)": halves(clamped),
    "gated_act, silu, interleaved; its layers are still called": mlp(alternating, merged=True),
}


@pytest.mark.parametrize("how", GENUINE)
def test_a_gated_mlp_is_known_by_what_it_does(how, device, ops):
    module, x = copy.deepcopy(GENUINE[how]).to(device), torch.randn(2, 5, 8, device=device)
    expected = module(x)
    assert cake_jit.patch(module) == cake_jit.PatchReport({"": how}, {})
    torch.testing.assert_close(module(x), expected)
    assert ops == {how.partition(",")[0]: 1}


def remembers(m, x):
    m.seen.append(1)
    return swiglu(m, x)


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return swiglu(m, x)


def replaced(module):
    module.forward = types.MethodType(lambda m, x: 2 * type(m).forward(m, x), module)
    return module


def around(step, **attributes):
    return mlp(lambda m, x: m.out(step(m, inner(m, x))), **attributes)


NO_FIT = "none that Activation describes"
LOOK_ALIKES = {
    "a sub-norm": (around(lambda m, h: m.norm(h), norm=nn.RMSNorm(12)), "has norm.weight"),
    "a bare sub-norm": (around(lambda m, h: F.rms_norm(h, [12])), "uses rms_norm"),
    "dropout": (around(lambda m, h: m.drop(h), drop=nn.Dropout(1e-9)).eval(), "dropout"),
    "a training factor": (around(lambda m, h: h * 2 if m.training else h), "differ between"),
    "sparsity": (around(lambda m, h: h * (h.abs() > 1e-30)), "uses abs"),
    "a far clamp": (around(lambda m, h: h.clamp(max=1e30)), NO_FIT),
    "a clamp of just the gate": (halves(lambda g, u: F.silu(g.clamp(max=1e4)) * u), NO_FIT),
    "a clamp after silu": (halves(lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7)), NO_FIT),
    "nearly silu": (halves(lambda g, u: F.silu(g) * u * 1.000001), NO_FIT),
    "mish": (mlp(swiglu, act=nn.Mish()), "uses mish"),
    "swapped halves": (halves(lambda u, g: F.silu(g) * u), "up half comes before"),
    "halves of another dimension": (halves(lambda g, u: F.silu(g) * u, dim=1), "probed|" + NO_FIT),
    "a residual": (mlp(lambda m, x: x + swiglu(m, x)), "input does not go just to"),
    "a scaled input": (mlp(lambda m, x: swiglu(m, 2 * x)), "input does not go just to"),
    "a step after down": (mlp(lambda m, x: swiglu(m, x).tanh()), "more than scale"),
    "a squared result": (mlp(lambda m, x: (y := swiglu(m, x)) * y), "more than scale"),
    "a tuple": (mlp(lambda m, x: (swiglu(m, x),)), "one tensor"),
    "a second argument": (mlp(lambda m, x, mask=None: swiglu(m, x)), r"takes \(x, mask\)"),
    "a layer used twice": (mlp(lambda m, x: m.out(m.act(m.a(x)) * m.a(x))), "each linear layer"),
    "a stopped gradient": (around(lambda m, h: h.detach()), "uses detach"),
    "a long-input branch": (around(lambda m, h: 2 * h if h.shape[0] > 9999 else h), "depend on"),
    "layer drop": (around(lambda m, h: h if torch.rand(()) < 2 else 0 * h), "random"),
    "Python's layer drop": (around(lambda m, h: h if random.random() < 2 else 0 * h), "random"),
    "a log": (mlp(remembers, seen=[]), "keeps state"),
    "its own precision": (mlp(without_autocast), "autocast"),
    "a replaced forward": (replaced(mlp(swiglu)), "already replaced"),
    "a replaced activation": (mlp(swiglu, act=replaced(nn.SiLU())), "act was already replaced"),
    "our own module": (cake_jit.nn.GatedMLP(8, 12), "its own settings"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    module, why = LOOK_ALIKES[name]
    before, draws, torch_draws = dict(vars(module)), random.getstate(), torch.get_rng_state()
    report = cake_jit.patch(module, norm=False)
    assert not report.patched
    assert re.search(why, report.skipped[""])
    assert vars(module) == before
    assert not getattr(module, "seen", [])
    assert random.getstate() == draws
    assert torch.get_rng_state().equal(torch_draws)


def experts(finish=lambda y: y, gating=lambda g, u: F.silu(g) * u):
    class Experts(nn.Module):
        def _apply_gate(self, gate_up):
            return gating(*gate_up.chunk(2, -1))

        def forward(self, x, chosen, weights):
            projected = torch.einsum("th,tkih->tki", x, self.gate_up_proj[chosen])
            gated = gating(*projected.chunk(2, -1))
            y = torch.einsum("tki,tkhi->tkh", gated, self.down_proj[chosen])
            return (finish(y) * weights[..., None]).sum(1)

    module = Experts()
    module.num_experts, module.config = 4, types.SimpleNamespace(_experts_implementation="eager")
    module.gate_up_proj = nn.Parameter(torch.randn(4, 24, 8) / 4)
    module.down_proj = nn.Parameter(torch.randn(4, 8, 12) / 4)
    return module


@pytest.mark.parametrize(
    ("module", "is_fused"),
    [
        (experts(), True),
        (experts(finish=lambda y: y.clamp(max=65504)), False),
        (experts(finish=lambda y: F.normalize(y, dim=-1)), False),
        (experts(gating=lambda g, u: F.silu(u) * g), False),
    ],
)
def test_only_an_ordinary_loop_over_experts_is_replaced(module, is_fused, ops):
    inputs = torch.randn(5, 8), torch.randint(4, (5, 2)), torch.rand(5, 2)
    expected, report = module(*inputs), cake_jit.patch(module)
    assert (report.patched.get("") == "gated_act in the experts, silu") == is_fused
    torch.testing.assert_close(module(*inputs), expected)
    assert bool(ops) == is_fused


def test_probing_fires_no_hook_and_keeps_every_mode():
    module, fired = mlp(swiglu).eval(), []
    module.act.train()
    for each in module.modules():
        each.register_forward_hook(lambda *_: fired.append("local"))
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda *_: fired.append("global")),
        torch.inference_mode(),
    ):
        assert cake_jit.patch(module).patched
        assert not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    assert not fired
    assert [each for each in module.modules() if each.training] == [module.act]


@pytest.mark.parametrize(
    "draw", [random.random, lambda: torch.rand((), dtype=torch.float64).item()]
)
def test_another_threads_random_numbers_neither_disturb_nor_are_disturbed(draw):
    drawn = []

    def beside(module, x):
        """Is run while `patch` probes, so the draws fall at the worst time."""
        thread = threading.Thread(target=lambda: drawn.append(draw()))
        thread.start()
        thread.join()
        return swiglu(module, x)

    def seed():
        random.seed(0)
        torch.manual_seed(0)

    module = mlp(beside)
    seed()
    assert cake_jit.patch(module).patched
    drawn.append(draw())
    seed()
    assert len(drawn) > 2
    assert drawn == [draw() for _ in drawn]


def test_a_model_is_patched_before_it_has_weights(ops):
    source, x = mlp(swiglu), torch.randn(3, 8)
    with torch.device("meta"):
        module = mlp(swiglu)
        assert cake_jit.patch(module).patched
    module.load_state_dict(source.state_dict(), assign=True)
    torch.testing.assert_close(module(x=x), source(x))
    assert ops == {"gated_mlp": 1}


def test_the_report_has_a_line_for_like_layers():
    blocks = nn.ModuleList([mlp(swiglu), mlp(swiglu), mlp(swiglu, act=nn.Mish())])
    other = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    model = nn.ModuleDict({"blocks": blocks, "other": other})
    assert str(cake_jit.patch(model, precision="fp8", recompute=True)).splitlines() == [
        "Patched 2 modules",
        "  blocks.* (2): gated_mlp, silu, fp8, recompute",
        "Skipped 1 module",
        "  blocks.2: it uses mish, which the kernels do not",
    ]
    assert str(cake_jit.patch(model, mlp=False)) == "Patched 0 modules"


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"model": "llama"}, TypeError, "model must be a torch.nn.Module, got str"),
        ({"mlp": "yes"}, TypeError, "mlp must be True or False, got str"),
        ({"norm": 2}, TypeError, "norm must be True or False, got int"),
        ({"loss": "fused"}, TypeError, "loss must be True or False, got str"),
        ({"reproducible": None}, TypeError, "reproducible must be True or False"),
        ({"reproducible": True, "loss": True}, ValueError, "cannot be used with loss=True"),
        ({"reproducible": True, "precision": "fp8"}, ValueError, "with precision='fp8'"),
        ({"reproducible": True, "recompute": True}, ValueError, "with recompute=True"),
        ({"recompute": 2}, TypeError, "recompute must be True or False, got int"),
        ({"match_eager": None}, TypeError, "match_eager must be True or False"),
        ({"precision": torch.bfloat16}, TypeError, "precision must be a string, got dtype"),
        ({"precision": "fp4"}, ValueError, "precision.*fp4.*native"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        cake_jit.patch(**{"model": nn.Identity()} | keywords)


def test_transformers_is_never_imported():
    code = """
        import sys, cake_jit
        assert "torch" not in sys.modules
        cake_jit.patch(cake_jit.nn.GatedMLP(8, 8))
        print("transformers" in sys.modules)
    """
    assert python(code).stdout == "False\n"
