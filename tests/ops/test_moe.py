"""`moe_experts` against float64, in every layout and with awkward routing."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from cake_jit import Activation, moe_experts
from cake_jit.families.moe_experts import general, steps
from cake_jit.nn.gating import Gating

GPT_OSS = Activation("silu", alpha=1.702, limit=2, up_offset=1)
DIFFERENTIABLE = ["x", "gate_up_weight", "down_weight", "weights", "gate_up_bias", "down_bias"]


class Layer(NamedTuple):
    tokens: int = 150
    hidden: int = 72
    width: int = 40
    experts: int = 6
    top_k: int = 3
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False
    bias: bool = False
    keywords: dict = {}  # noqa: RUF012

    def arguments(self, device, ids=None):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape, spread=1.0, dtype=self.dtype):
            return (torch.randn(shape, generator=generator) * spread).to(device, dtype)

        def stack(out, depth):
            weight = normal(self.experts, out, depth, spread=depth**-0.5)
            return weight.view(-1, depth, out).mT if self.transposed else weight

        projected = self.width * (2 if self.keywords.get("gated", True) else 1)
        scores, best = normal(self.tokens, self.experts, dtype=torch.float32).topk(self.top_k)
        return self.keywords | {
            "x": normal(self.tokens, self.hidden),
            "gate_up_weight": stack(projected, self.hidden),
            "down_weight": stack(self.hidden, self.width),
            "ids": best if ids is None else ids.to(device),
            "weights": scores.softmax(-1),
            "gate_up_bias": normal(self.experts, projected) if self.bias else None,
            "down_bias": normal(self.experts, self.hidden) if self.bias else None,
        }


def eager(x, gate_up_weight, down_weight, ids, weights, gate_up_bias, down_bias, **keywords):
    """A loop over the experts, as transformers has it."""
    by = keywords.get("activation", Activation())
    gating, result = Gating(by, keywords.get("interleaved", False)), torch.zeros_like(x)
    for e in range(len(down_weight)):
        tokens, choices = torch.where(ids == e)
        biases = [0 if each is None else each[e] for each in (gate_up_bias, down_bias)]
        y = F.linear(x[tokens], gate_up_weight[e]) + biases[0]
        y = gating.in_pytorch(y, None if keywords.get("gated", True) else torch.ones_like(y))
        y = (F.linear(y, down_weight[e]) + biases[1]) * weights[tokens, choices, None]
        result = result.index_add(0, tokens, y.to(x.dtype))
    return result


def outcome(function, arguments, dtype=None, trained=DIFFERENTIABLE):
    given = {name: arguments[name] for name in DIFFERENTIABLE if arguments[name] is not None}
    given = {name: each.detach().to(dtype or each.dtype) for name, each in given.items()}
    leaves = {name: each.requires_grad_() for name, each in given.items() if name in trained}
    result = function(**arguments | given)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    grads = torch.autograd.grad(result, list(leaves.values()), upstream.to(result))
    return {"result": result.detach(), **dict(zip(leaves, grads, strict=True))}


def assert_right(arguments):
    found, exact = outcome(moe_experts, arguments), outcome(eager, arguments, torch.float64)
    theirs = outcome(eager, arguments)
    for name, expected in exact.items():
        # Small tensors have few roundings, so their errors scatter.
        allowed = max(1.05 * relative_error(theirs[name], expected), 1e-5)
        assert relative_error(found[name], expected) <= allowed, name
    return found


LAYERS = {
    "Qwen3": Layer(),
    "FP16": Layer(dtype=torch.float16, bias=True),
    "FP32": Layer(dtype=torch.float32, bias=True),
    "gpt-oss": Layer(
        transposed=True, bias=True, keywords={"activation": GPT_OSS, "interleaved": True}
    ),
    "interleaved": Layer(keywords={"activation": Activation("gelu_tanh"), "interleaved": True}),
    "Llama 4": Layer(transposed=True, top_k=1),
    "Nemotron-H": Layer(keywords={"activation": Activation("relu2"), "gated": False}),
    "odd widths": Layer(hidden=37, width=21, bias=True),
    "odd and interleaved": Layer(width=21, bias=True, keywords={"interleaved": True}),
    "decode": Layer(tokens=2, hidden=520, width=264, experts=40, top_k=8, bias=True),
    "several tiles": Layer(tokens=700, hidden=392, width=200, experts=3, top_k=2),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_it_is_as_near_to_float64_as_eager(layer, device):
    arguments = layer.arguments(device)
    found = assert_right(arguments)
    if layer.hidden % 8 == layer.width % 8 == 0:
        for name in ("gate_up_weight", "down_weight"):
            assert found[name].stride() == arguments[name].stride()


def drawn(low, high, dtype=torch.int64):
    return torch.randint(
        low, high, (150, 3), generator=torch.Generator().manual_seed(1), dtype=dtype
    )


ROUTINGS = {
    "empty experts": drawn(0, 3) * 2,
    "all on one expert": torch.full((150, 3), 4),
    "repeated": drawn(0, 2, torch.int32),
    "out of range": drawn(-3, 9, torch.int32),
    "beyond 32 bits": drawn(0, 6) + drawn(0, 2) * 2**32,
}


@pytest.mark.parametrize("ids", ROUTINGS.values(), ids=ROUTINGS)
def test_awkward_routing(ids, device):
    found = assert_right(Layer(bias=True).arguments(device, ids))
    unchosen = [e for e in range(6) if e not in ids]
    for name in ("gate_up_weight", "down_weight", "gate_up_bias", "down_bias"):
        assert not found[name][unchosen].any()
    assert not found["weights"][(ids < 0) | (ids >= 6)].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", "Nemotron-H"])
def test_the_general_way_on_a_gpu(name, monkeypatch):
    """As Blackwell runs it, with empty experts and another rank's."""
    monkeypatch.setattr(steps, "_kernel", lambda *_: None)
    found = assert_right(LAYERS[name].arguments("cuda", drawn(0, 5) * 2))
    assert not found["gate_up_weight"][1::2].any()
    assert not found["down_weight"][1::2].any()


def test_a_rank_with_none_of_the_chosen_experts(device):
    arguments = Layer(bias=True).arguments(device, torch.full((150, 3), 6))
    arguments["weights"].fill_(torch.nan)
    assert not any(each.any() for each in outcome(moe_experts, arguments).values())


def test_a_nan_stays_with_its_token_and_its_experts(device):
    arguments = Layer().arguments(device)
    arguments["x"][7, 3] = torch.nan
    found, chosen = outcome(moe_experts, arguments), sorted(arguments["ids"][7].tolist())
    for name, each in found.items():
        hit = each.isnan().flatten(1).any(1).nonzero().flatten().tolist()
        assert hit == (chosen if name.endswith("_weight") else [7]), name


@pytest.mark.parametrize("trained", DIFFERENTIABLE)
def test_a_gradient_does_not_depend_on_which_others_are_wanted(trained, device):
    arguments = Layer(bias=True).arguments(device)
    alone = outcome(moe_experts, arguments, trained=[trained])
    assert torch.equal(alone[trained], outcome(moe_experts, arguments)[trained])


def test_leading_dimensions_and_autocast(device):
    arguments = Layer(dtype=torch.float32).arguments(device)
    narrow = {n: arguments[n].bfloat16() for n in ("x", "gate_up_weight", "down_weight")}
    batched = {name: arguments[name].unflatten(0, (5, 30)) for name in ("x", "ids", "weights")}
    with torch.autocast(device.type, torch.bfloat16):
        result = moe_experts(**arguments | batched)
    assert torch.equal(result, moe_experts(**arguments | narrow).view(5, 30, -1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"gate_up_weight": torch.ones(6, 40, 72)},
            r"gate_up_weight must have shape \[6, 80, 72\]",
        ),
        ({"down_weight": torch.ones(6, 64, 40)}, r"down_weight must have shape \[6, 72, 40\]"),
        ({"down_weight": torch.ones(0, 72, 40)}, "down_weight must have .* 1 to 4096 experts"),
        ({"down_bias": torch.ones(72)}, r"down_bias must have shape \[6, 72\]"),
        ({"ids": torch.ones(149, 3, dtype=torch.int64)}, r"ids must have shape \[150, top_k\]"),
        ({"weights": torch.ones(150, 2)}, r"weights must have shape \[150, 3\]"),
        ({"gated": False}, r"gate_up_weight must have shape \[6, 40, 72\]"),
        ({"precision": "fp4"}, "precision"),
    ],
)
def test_what_disagrees_is_named(change, words):
    with pytest.raises(ValueError, match=words):
        moe_experts(**Layer(dtype=torch.float32).arguments("cpu") | change)


@pytest.fixture
def hopper(monkeypatch):
    """Any use of the general way fails."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(general, "torch", None)
    return torch.device("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 200, 3000])
@pytest.mark.parametrize("name", ["Qwen3", "FP16", "gpt-oss", "Llama 4", "Nemotron-H"])
def test_hoppers_kernels_serve_and_repeat_their_bits(name, tokens, hopper):
    layer = LAYERS[name]._replace(tokens=tokens, hidden=520, width=264, experts=12)
    arguments = layer.arguments(hopper)
    first = assert_right(arguments) if tokens > 16 else outcome(moe_experts, arguments)
    assert (
        relative_error(first["result"], outcome(eager, arguments, torch.float64)["result"]) < 0.01
    )
    for _ in range(5):
        torch.testing.assert_close(outcome(moe_experts, arguments), first, rtol=0, atol=0)


@pytest.mark.gpu
def test_more_experts_than_shared_memory_holds(hopper):
    assert_right(Layer(tokens=900, hidden=16, width=8, experts=1100).arguments(hopper))


@pytest.mark.gpu
def test_more_than_2_to_the_31_gathered_elements():
    """Every token is one of a few, so a small layer says what each must get."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    few = Layer(tokens=64, hidden=4096, width=64, experts=16, top_k=8).arguments("cuda")
    many = few | {name: few[name].repeat(1030, 1) for name in ("x", "ids", "weights")}
    assert many["ids"].numel() * 4096 > 2**31
    outcomes = []
    for arguments in (few, many):
        leaves = [arguments[name].requires_grad_() for name in DIFFERENTIABLE[:4]]
        result = moe_experts(**arguments)
        outcomes.append([result, *torch.autograd.grad(result, leaves, arguments["x"])])
    for small, large in zip(*outcomes, strict=True):
        expected = small * 1030 if small.dim() == 3 else small.repeat(1030, 1)
        assert relative_error(large, expected.double()) < 2**-7
