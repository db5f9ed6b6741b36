"""Hopper's FP8 kernels: through the public ops on every route, and through their bindings."""

import pytest
import torch
from fp8_weights import (
    IN_FP8,
    ONE_GEMM,
    TWO_GEMMS,
    Draw,
    assert_near,
    exact_experts,
    exact_linear,
    exact_mlp,
    outcome,
)
from support import SHIPPED, as_bytes, assert_same_values

from cake_jit import Activation, find, fp8_linear, gated_act_quantize, gated_mlp, moe_experts
from cake_jit.families.fp8_gemm import steps
from cake_jit.families.fp8_gemm.problems import Problem
from cake_jit.families.fp8_gemm.workloads import hard_cases

pytestmark = pytest.mark.gpu

ADJUSTED = Activation("silu", alpha=1.702, limit=2, up_offset=1)
FORMS = [form for form in SHIPPED.forms() if form.startswith(("fp8_gemm.", "fp8_decode."))]


@pytest.fixture
def hopper(monkeypatch):
    """Any use of the general implementation fails."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(steps, "general", None)
    return torch.device("cuda", 0)


def first_sizes(*names):
    """One token, and the least size of every shipped record of these forms."""
    forms = [form for form in FORMS if form.partition(".")[2] in names]
    layers = [layer for form in forms for layer in SHIPPED.layers(form, "sm_90a")]
    starts = {size for layer in layers for r in layer for size in (r.min_size, r.max_size + 1)}
    return sorted({1, *(size for size in starts if 0 < size <= 8192)})


def kernels_of(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    return [each.name for each in sorted(events, key=lambda each: each.time_range.start)]


def count(family, names):
    return sum(name.startswith(family) for name in names)


@pytest.mark.parametrize("tokens", sorted({*first_sizes("linear", "gate_up"), 13, 1300}))
def test_every_dense_route_with_partial_blocks(tokens, hopper):
    draw = Draw(hopper)
    for width in (4104, 8200, 17000):  # routes also go by it
        assert_near(fp8_linear, exact_linear, draw.linear(tokens, 1040, width), ONE_GEMM)
    arguments = draw.mlp(tokens, 1040, 2064)
    found = assert_near(gated_mlp, exact_mlp, arguments, TWO_GEMMS)
    for _ in range(3):  # in inference, and on every run
        assert torch.equal(gated_mlp(**arguments), found["result"])


@pytest.mark.parametrize("rows", sorted({*first_sizes("experts_linear", "experts_gate_up"), 700}))
def test_every_route_of_experts(rows, hopper):
    arguments = Draw(hopper).experts(2 * rows, 528, 384)  # 3 of 6 experts for each token
    found = assert_near(moe_experts, exact_experts, arguments, 2 * TWO_GEMMS)
    for _ in range(3):
        assert torch.equal(moe_experts(**arguments), found["result"])


@pytest.mark.parametrize("tokens", [2, 300])
def test_fp16_with_an_adjusted_activation(tokens, hopper):
    draw, gating = Draw(hopper, torch.float16), {"activation": ADJUSTED, "match_eager": True}
    assert_near(gated_mlp, exact_mlp, draw.mlp(tokens, 272, 256, merged=True) | gating, TWO_GEMMS)
    arguments = draw.experts(tokens, 272, 256, **gating)
    assert_near(moe_experts, exact_experts, arguments, 2 * TWO_GEMMS)


@pytest.mark.parametrize("tokens", [2, 1000])
@pytest.mark.parametrize("width", [384, 208])
def test_experts_train_on_the_kernels(tokens, width, hopper):
    arguments = Draw(hopper).experts(tokens, 528, width, frozen=False)
    tolerance = IN_FP8 if tokens > 2 else 2 * IN_FP8  # the errors of six routing weights scatter
    found = assert_near(moe_experts, exact_experts, arguments, tolerance, precision="fp8")
    again = outcome(moe_experts, arguments, precision="fp8")
    torch.testing.assert_close(again, found, rtol=0, atol=0)


def spaced(tensor):
    """A view whose rows are 16 values further apart, and start 16 values in."""
    wide = as_bytes(tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 16)).fill_(0xFF)
    return wide.view(tensor.dtype)[..., 16:].copy_(tensor)


@pytest.mark.parametrize("tokens", [2, 300])
def test_strides_change_no_bit(tokens, hopper):
    def strided(value):
        if isinstance(value, tuple):
            return spaced(value[0]), value[1].mT.contiguous().mT
        return spaced(value) if value.dtype == torch.bfloat16 else value

    draw = Draw(hopper)
    for function, arguments in [
        (gated_mlp, draw.mlp(tokens, 272, 400)),
        (moe_experts, draw.experts(tokens, 272, 256)),
    ]:
        views = {name: strided(each) for name, each in arguments.items()}
        assert torch.equal(function(**views), function(**arguments))


@pytest.mark.parametrize("form", ["fp8_gemm.gate_up", "fp8_gemm.experts_gate_up"])
def test_the_epilogue_writes_the_quantizers_bytes(form, hopper):
    """For normal values, a token of zeros and one with a NaN."""
    stack = {"ids": torch.arange(600, device=hopper).view(300, 2) % 5, "experts": 5}
    problem = Problem(form, 300, 528, 400, hopper, {}, **stack if "experts" in form else {})
    as_bytes(problem.x.values)[7] = 0
    problem.x.scales[9, 1] = torch.nan
    workload = problem.workload()
    gate, up = problem.normal(problem.rows, 800).chunk(2, 1)
    _, binding = find(form, hopper, workload.size, rows=workload.rows)
    binding(*workload.inputs[:-2], gate, up, *workload.outputs)
    expected = gated_act_quantize(gate, up, format="fp8_block")
    assert gate.isnan().any(1).sum() == problem.rows // 300
    assert torch.equal(as_bytes(workload.outputs[0]), as_bytes(expected.row_output))
    assert_same_values(workload.outputs[1], expected.row_scales)


def test_inference_allocates_no_gate_or_up(hopper):
    tokens, hidden, width = 2048, 256, 4096
    arguments = Draw(hopper).mlp(tokens, hidden, width, bias=False)
    gated_mlp(**arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gated_mlp(**arguments)
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens * width  # the gate's bytes


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_which_kernels_run(hopper):
    def families(function, arguments):
        names = kernels_of(lambda: function(**arguments))
        known = ("fp8_decode", "fp8_gemm", "gated_act", "moe_rows")
        return [next((each for each in known if name.startswith(each)), name) for name in names]

    draw, decode, gemms = Draw(hopper), ["fp8_decode"] * 2, ["gated_act", "fp8_gemm", "fp8_gemm"]
    assert families(gated_mlp, draw.mlp(1, 256, 512)) == decode
    assert families(gated_mlp, draw.mlp(1024, 256, 512)) == gemms
    assert families(moe_experts, draw.experts(1, 256, 128)) == ["moe_rows", *decode, "moe_rows"]
    assert families(moe_experts, draw.experts(512, 256, 128)) == ["moe_rows", *gemms, "moe_rows"]

    arguments = draw.experts(512, 256, 128, frozen=False, bias=False, precision="fp8")
    names = kernels_of(lambda: outcome(moe_experts, arguments))
    # Two stacks, the tokens, and the gradients of the result and of gate and up are quantized.
    assert [count(each, names) for each in ("fp8_gemm", "moe_experts", "gated_act")] == [4, 2, 5]

    arguments = {f"{name}_weight": draw.weight(512, 512) for name in ("gate", "up", "down")}
    arguments |= {"x": draw.normal(1024, 512), "precision": "fp8"}
    assert count("fp8_gemm", kernels_of(lambda: outcome(gated_mlp, arguments))) == 4


@pytest.mark.parametrize("form", FORMS)
def test_a_binding_refuses_each_bad_tensor(form, hopper):
    workload = hard_cases(form, hopper)[1]
    served, binding = find(form, hopper, 1 if "decode" in form else 512, rows=1)
    assert served == form
    arguments = list(workload.arguments)
    for i, tensor in enumerate(arguments):
        if torch.is_tensor(tensor) and tensor.numel():
            wrong = [tensor.double(), tensor[..., :-1], tensor.cpu()]
            if tensor.dtype == torch.float8_e4m3fn:
                flat = tensor.new_empty(tensor.numel() + 8)
                wrong.append(flat[8:].view(tensor.shape))  # its rows start at 8 bytes
            for each in wrong:
                with pytest.raises((TypeError, ValueError)):
                    binding(*arguments[:i], each, *arguments[i + 1 :])
    with pytest.raises((TypeError, ValueError)):
        binding(*arguments[:-1])
