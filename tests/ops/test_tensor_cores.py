"""The `gated_gemm` kernels, and `gated_mlp`'s way to them."""

import random

import pytest
import torch
from calls import DTYPES
from support import SHIPPED, Guarded, bind_all, relative_error

from cake_jit import Activation, gated_mlp, reference, route
from cake_jit.activation import adjustments
from cake_jit.jit.program import Program

FAMILY = SHIPPED.family_of("gated_gemm.fwd")


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")


def seeded_programs(form, count):
    generator = random.Random(form)
    programs = [each.program for each in SHIPPED.spans(form, "sm_90a", {}).routes if each.program]
    while len(programs) < count:
        options, params = (
            {name: generator.choice(choice.values) for name, choice in choices.by_name.items()}
            for choices in (FAMILY.options, FAMILY.backends["cuda"].params)
        )
        if not FAMILY.broken_rule(form, "cuda", options | params):
            programs.append(Program(FAMILY, form, "cuda", options, params))
    return zip(programs, bind_all(programs, "cuda"), strict=True)


def check_on_integers(program, binding, tokens, features, depth):
    """Their sums have no rounding, so every order gives the same."""
    given = program.constants
    dtype, by = (
        DTYPES[given["dtype"]],
        Activation(given["activation"], limit=3 if given["adjusted"] else None),
    )
    gating = {"activation": by, "match_eager": given["match_eager"]}

    def integers(rows, cols, unit=1.0):
        return (torch.randint(-3, 4, (rows, cols + 8), device="cuda") * unit).to(dtype)[:, 8:]

    x = integers(tokens, depth, 1 / 16)
    if given["backward"]:
        weight, gate, up = (
            integers(depth, features),
            *(integers(tokens, features, 0.77) for _ in range(2)),
        )
        grad = (x.double() @ weight.double()).to(dtype)
        both = reference.gated_act_backward(gate, up, grad_output=grad, **gating)
        inputs, expected = (
            [weight, gate, up],
            [half.contiguous() for half in both.tensor_split(2, 1)],
        )
    else:
        weights, bias = [integers(features, depth) for _ in range(2)], integers(1, features)[0]
        gate, up = (
            (x.double() @ w.double().t() + b).to(dtype)
            for w, b in zip(weights, [0, bias], strict=True)
        )
        inputs, expected = [*weights, None, bias], [gate, up]
    expected.append(reference.gated_act(gate, up, **gating))
    buffers = Guarded(expected)
    binding(x, *inputs, *adjustments(by), *buffers.out)
    assert all(map(torch.equal, buffers.out, expected)), (tokens, features, depth, given)
    buffers.assert_nothing_else_written()


@pytest.mark.gpu
@pytest.mark.parametrize("form", FAMILY.forms)
def test_exact_on_small_integers(hopper, form):
    for program, binding in seeded_programs(form, 10):
        for shape in [(1, 8, 8), (129, 200, 72), (256, 768, 1024), (4100, 2600, 520)]:
            check_on_integers(program, binding, *shape)


def kernels_of(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.name.startswith("gated_")]


def mlp_tensors(tokens, hidden, width, merged=False):
    torch.manual_seed(0)
    shapes = [(tokens, hidden), ((1 + merged) * width, hidden), (width, hidden), (hidden, width)]
    tensors = [
        torch.randn(shape, device="cuda") * (shape[1] ** -0.5 if i else 1)
        for i, shape in enumerate(shapes)
    ]
    return [
        None if merged and i == 2 else t.bfloat16().requires_grad_() for i, t in enumerate(tensors)
    ]


def train(function, tensors):
    out = function(*tensors)
    return [
        out.detach(),
        *torch.autograd.grad(out, [t for t in tensors if t is not None], tensors[0].detach()),
    ]


def eager(x, gate_weight, up_weight, down_weight):
    gate = x @ gate_weight.t()
    gate, up = gate.chunk(2, 1) if up_weight is None else (gate, x @ up_weight.t())
    return (torch.nn.functional.silu(gate) * up) @ down_weight.t()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("width", "merged", "kernels"),
    [
        (1000, False, ["gated_gemm_kernel"] * 2),
        (1000, True, ["gated_gemm_kernel"] * 2),
        (431, False, ["gated_act_any"] * 2),
    ],
)
def test_the_mlp_takes_them_where_it_can(hopper, width, merged, kernels):
    tensors = mlp_tensors(4099, 896, width, merged)
    assert kernels_of(lambda: train(gated_mlp, tensors)) == kernels
    ours, exact = (
        train(gated_mlp, tensors),
        train(eager, [t if t is None else t.double() for t in tensors]),
    )
    for actual, theirs, wanted in zip(ours, train(eager, tensors), exact, strict=True):
        assert relative_error(actual, wanted) <= relative_error(theirs, wanted)
    for _ in range(20):
        assert all(map(torch.equal, train(gated_mlp, tensors), ours))


@pytest.mark.gpu
def test_inference_makes_no_gate_or_up_and_replays_in_a_graph(hopper):
    tensors = [each.detach() for each in mlp_tensors(4096, 256, 4096)]
    graph = torch.cuda.CUDAGraph()
    gated_mlp(*tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gated_mlp(*tensors)
    assert torch.cuda.max_memory_allocated() - before == 2 * 4096 * (4096 + 256)
    with torch.cuda.graph(graph):
        out = gated_mlp(*tensors)
    tensors[0].normal_()
    graph.replay()
    assert torch.equal(out, gated_mlp(*tensors))


@pytest.mark.parametrize("tokens", [1, 2, 3, 9, 20, 300, 1024, 8192])
def test_no_route_leads_to_a_kernel_that_cannot_serve(tokens):
    for form in ("gated_mlp.gate_up", "gated_mlp.down", "gated_gemm.bwd"):
        assert route(form, "sm_90a", tokens, dtype="fp32").form == "torch"
        assert {route(form, arch, tokens).form for arch in ("cpu", "sm_80", "sm_100a")} == {"torch"}
