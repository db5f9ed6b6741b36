"""`gated_mlp` against float64 and eager PyTorch, in every way that it can go."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from calls import GPT_OSS
from support import SHIPPED, Guarded, assert_same_values, bind_all, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from cake_jit import Activation, gated_mlp, reference
from cake_jit.activation import adjustments
from cake_jit.families.gated_mlp import fp8, passes, recipes
from cake_jit.jit.program import Program

NAMES = ["x", "gate_weight", "up_weight", "down_weight", "gate_bias", "up_bias", "down_bias"]


def tensors_of(
    device, leading=(3, 7), hidden=40, width=431, dtype=torch.float32, merged=False, bias=True
):
    torch.manual_seed(0)
    gates = 2 * width if merged else width
    shapes = [(*leading, hidden), (gates, hidden), (width, hidden), (hidden, width)]
    shapes += [(gates,), (width,), (hidden,)]
    tensors = {}
    for name, shape in zip(NAMES, shapes, strict=True):
        values = torch.randn(shape, device=device) * (shape[-1] ** -0.5 if "weight" in name else 1)
        absent = (merged and name.startswith("up")) or (name.endswith("bias") and not bias)
        tensors[name] = None if absent else values.to(dtype).requires_grad_()
    return tensors


def eager(x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias, activation="silu"):
    gate = F.linear(x, gate_weight, gate_bias)
    gate, up = gate.chunk(2, -1) if up_weight is None else (gate, F.linear(x, up_weight, up_bias))
    if activation == GPT_OSS:
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        return F.linear(gate * (1.702 * gate).sigmoid() * up, down_weight, down_bias)
    return F.linear(getattr(F, activation)(gate) * up, down_weight, down_bias)


def results(function, tensors, dtype=None):
    """The value, then the gradient of each tensor that needs one."""
    if dtype:
        tensors = {
            n: t if t is None else t.detach().to(dtype).requires_grad_(t.requires_grad)
            for n, t in tensors.items()
        }
    value = function(**tensors)
    grad = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(value)
    leaves = [t for t in tensors.values() if t is not None and t.requires_grad]
    return [value.detach(), *torch.autograd.grad(value, leaves, grad)]


def errors(function, tensors, activation="silu"):
    exact = results(functools.partial(eager, activation=activation), tensors, torch.float64)
    actual = results(functools.partial(function, activation=activation), tensors)
    assert [t.shape for t in actual] == [t.shape for t in exact]
    return list(map(relative_error, actual, exact))


@pytest.mark.parametrize("activation", ["silu", "gelu", GPT_OSS], ids=str)
@pytest.mark.parametrize(
    ("merged", "bias", "recompute"), [(0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 0, 1)]
)
def test_fp32_is_within_1e_5_of_float64(device, monkeypatch, activation, merged, bias, recompute):
    monkeypatch.setattr(passes, "CHUNK_TOKENS", 8)
    ours = functools.partial(gated_mlp, recompute=recompute)
    assert max(errors(ours, tensors_of(device, merged=merged, bias=bias), activation)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("leading", [(), (5,), (2, 8), (70,)])
@pytest.mark.parametrize(("width", "merged"), [(431, False), (520, False), (520, True)])
def test_16_bits_are_no_further_from_float64_than_eager(device, dtype, leading, width, merged):
    tensors = tensors_of(device, leading, 264, width, dtype, merged)
    assert sum(errors(gated_mlp, tensors)) <= sum(errors(eager, tensors))
    with torch.no_grad():
        inferred = gated_mlp(**tensors)
    assert torch.equal(inferred, gated_mlp(**tensors))
    assert (
        relative_error(inferred, reference.gated_mlp(**tensors).double()) < torch.finfo(dtype).eps
    )


@pytest.mark.gpu
def test_one_token_is_padded_for_the_gradients_of_large_weights():
    tensors = tensors_of("cuda", (1,), 2048, 4096)
    assert max(errors(gated_mlp, tensors)) < 1e-5


@pytest.mark.parametrize("precision", ["native", "fp8"])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_tokens(device, precision, recompute):
    ours = functools.partial(gated_mlp, precision=precision, recompute=recompute)
    value, *gradients = results(ours, tensors_of(device, (2, 0), dtype=torch.bfloat16))
    assert value.shape == (2, 0, 40)
    assert not any(each.any() for each in gradients)


@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_the_output_may_be_added_to_and_backward_run_twice(device, precision):
    tensors = tensors_of(device, (2, 64), 128, 128, torch.bfloat16)
    out = gated_mlp(**tensors, precision=precision)
    assert not out._is_view()
    loss = out.add_(tensors["x"]).float().square().sum()
    first, second = (
        torch.autograd.grad(loss, [*tensors.values()], retain_graph=True) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(("recompute", "widths"), [(False, 2), (True, 0)])
def test_what_is_kept_for_backward(device, recompute, widths):
    tensors, kept = tensors_of(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        gated_mlp(**tensors, recompute=recompute)
    extra = [t for t in kept if t.data_ptr() not in {each.data_ptr() for each in tensors.values()}]
    assert sum(t.numel() for t in extra) == widths * 21 * 431


@pytest.mark.parametrize(
    ("trained", "products"),
    [
        (["x"], 3),
        (["down_weight"], 1),
        (["up_weight"], 2),
        (["down_bias"], 0),
        (["gate_bias"], 1),
        (NAMES, 6),
    ],
)
def test_frozen_weights_cost_no_product(device, trained, products):
    tensors = {n: t.requires_grad_(n in trained) for n, t in tensors_of(device).items()}
    assert max(errors(gated_mlp, tensors)) < 1e-5
    loss = gated_mlp(**tensors).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert sum(e.name in ("aten::mm", "aten::addmm_") for e in profile.events()) == products


def test_autocast(device):
    tensors = tensors_of(device)
    with torch.autocast(device.type, torch.bfloat16):
        value, *gradients = results(gated_mlp, tensors)
    expected = results(gated_mlp, tensors, torch.bfloat16)
    assert_same_values(value, expected[0])
    for actual, wanted in zip(gradients, expected[1:], strict=True):
        assert_same_values(actual, wanted.float())


def test_views(device):
    tensors = tensors_of(device, (4,), 64, 128, torch.bfloat16)
    turned = {n: t.detach().t().contiguous().t().requires_grad_() for n, t in tensors.items()}
    assert sum(errors(gated_mlp, turned)) <= sum(errors(eager, turned))


@pytest.mark.parametrize(
    ("precision", "recompute"), [("native", False), ("native", True), ("fp8", False)]
)
def test_one_compiled_graph_serves_every_batch(device, precision, recompute):
    def model(**tensors):
        return gated_mlp(
            **tensors, activation=GPT_OSS, precision=precision, recompute=recompute
        ).mul_(2)

    torch.compiler.reset()
    counter = CompileCounterWithBackend(
        "inductor" if device.type == "cuda" or recompute else "aot_eager"
    )
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for tokens in (3, 200):
        tensors = tensors_of(device, (2, tokens), 128, 256, torch.bfloat16)
        torch._dynamo.mark_dynamic(tensors["x"], 1)
        assert all(map(torch.equal, results(compiled, tensors), results(model, tensors)))
    assert counter.frame_count == 1


def test_a_dispatch_mode_sees_one_op_each_way(device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    tensors = tensors_of(device)
    with Watch():
        watched = results(gated_mlp, tensors)
    assert [name for name in seen if "cake_jit" in name] == [
        "cake_jit::gated_mlp",
        "cake_jit::gated_mlp_backward",
    ]
    assert all(map(torch.equal, watched, results(gated_mlp, tensors)))


# A product of two E4M3 factors errs by 3.7%, and a gradient passes through up to three.
FP8_ERROR = 0.08


@pytest.mark.parametrize("recipe", ["of the device", "MXFP8, dequantized"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "merged", "recompute"),
    [(256, 512, 1024, False, False), (131, 200, 431, True, False), (300, 384, 640, False, True)],
)
def test_fp8(device, monkeypatch, recipe, tokens, hidden, width, merged, recompute):
    monkeypatch.setattr(passes, "CHUNK_TOKENS", 128)
    if recipe != "of the device":
        emulated = recipes.MXFP8._replace(gemm=recipes.dequantized_gemm)
        monkeypatch.setattr(recipes, "recipe_for", lambda device: emulated)
    ours = functools.partial(gated_mlp, precision="fp8", recompute=recompute)
    found = errors(ours, tensors_of(device, (tokens,), hidden, width, torch.bfloat16, merged))
    assert max(found) < FP8_ERROR
    assert min(found[:3]) > 0.02  # so it was FP8


def test_fp8_copies_no_tokens_to_pad_them(device, monkeypatch):
    monkeypatch.setattr(fp8, "pad", None)
    ours = functools.partial(gated_mlp, precision="fp8")
    assert max(errors(ours, tensors_of(device, (131,), 256, 384, torch.bfloat16))) < FP8_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 131, 388])
def test_the_real_fp8_product_agrees_with_the_dequantized_one(monkeypatch, dtype, tokens):
    tensors = tensors_of("cuda", (tokens,), 640, 896, dtype)
    ours = functools.partial(gated_mlp, precision="fp8")
    real, recipe = results(ours, tensors), recipes.recipe_for(tensors["x"].device)
    monkeypatch.setattr(fp8, "_has_kernels", lambda *_: False)
    monkeypatch.setattr(
        recipes, "recipe_for", lambda _: recipe._replace(gemm=recipes.dequantized_gemm)
    )
    assert (
        max(map(relative_error, real, [t.double() for t in results(ours, tensors)])) < FP8_ERROR / 4
    )


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": torch.zeros(3, 41)}, ValueError, r"gate_weight must have shape \[431, 41\]"),
        ({"x": torch.zeros(3, 40).double()}, TypeError, "x must have dtype"),
        ({"up_weight": None}, ValueError, "up_bias must be None when up_weight is"),
        (
            {"up_weight": None, "up_bias": None},
            ValueError,
            r"gate_weight must have shape \[862, 40\]",
        ),
        ({"down_weight": None}, TypeError, "down_weight must be a tensor"),
        ({"down_bias": torch.zeros(41)}, ValueError, r"down_bias must have shape \[40\]"),
        (
            {"up_weight": torch.zeros(431, 40).half()},
            TypeError,
            "up_weight must have dtype float32",
        ),
        ({"precision": "fp4"}, ValueError, "unknown precision 'fp4'.*native, fp8"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        gated_mlp(**tensors_of("cpu") | changes)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.slow
def test_fp8_compiles_where_the_data_decides_the_number_of_tokens():
    def some(x, **weights):
        return gated_mlp(x[x[..., 0] > 0], **weights, precision="fp8")

    tensors, compiled = tensors_of("cpu"), torch.compile(some, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, results(compiled, tensors), results(some, tensors)))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["gated_mlp.gate_up", "gated_mlp.down"])
def test_the_decode_kernel_is_exact_on_small_integers(form):
    """Their sums have no rounding, so every order gives the same."""
    generator, family, programs = random.Random(form), SHIPPED.family_of(form), []
    while len(programs) < 16:
        options, params = (
            {name: generator.choice(choice.values) for name, choice in choices.by_name.items()}
            for choices in (family.options_of(form), family.backends["cuda"].params)
        )
        if not family.broken_rule(form, "cuda", options | params):
            programs.append(Program(family, form, "cuda", options, params))
    assert {program.params["slices"] for program in programs} == {1, 2, 4, 8}
    for program, binding in zip(programs, bind_all(programs, "cuda"), strict=True):
        given = program.constants
        dtype = torch.bfloat16 if given["dtype"] == "bf16" else torch.float16
        for tokens, features, depth in [(1, 1, 8), (16, 128, 4096), (9, 431, 1064), (77, 50, 264)]:
            x, *weights = (
                torch.randint(-3, 4, (n, depth + 8), device="cuda")[:, 8:]
                for n in (tokens, features, features)
            )
            x, weights = (
                x.to(dtype) / 16,
                [torch.cat([w, w], 1).to(dtype)[:, :depth] for w in weights],
            )
            biases = [torch.randint(-3, 4, (features,), device="cuda").to(dtype), None]
            expected = [
                F.linear(x.double(), w.double(), b if b is None else b.double()).to(dtype)
                for w, b in zip(weights, biases, strict=True)
            ]
            by = Activation(given["activation"], limit=3 if given["adjusted"] else None)
            expected.append(
                reference.gated_act(*expected, activation=by, match_eager=given["match_eager"])
            )
            buffers = Guarded(expected if given["gated"] else expected[:1])
            inputs = (
                [*weights, *biases, *adjustments(by)] if given["gated"] else [weights[0], biases[0]]
            )
            binding(x, *inputs, *buffers.out)
            assert all(map(torch.equal, buffers.out, expected)), given
            buffers.assert_nothing_else_written()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decoding_on_hopper_is_two_launches_and_replays_in_a_graph():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    tensors = {n: t.detach() for n, t in tensors_of("cuda", (4,), 256, 512, torch.bfloat16).items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gated_mlp(**tensors)
    tensors["x"].normal_()
    graph.replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        again = gated_mlp(**tensors)
        torch.cuda.synchronize()
    assert [e.name for e in profile.events() if e.device_type.name == "CUDA"] == [
        "gated_mlp_decode"
    ] * 2
    assert torch.equal(out, again)
