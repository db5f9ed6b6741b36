"""FP8 weights in the public ops, and experts that train in FP8, on whatever serves the device."""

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
from support import relative_error

from cake_jit import NotPrebuiltError, Quantized, fp8_linear, gated_mlp, moe_experts, quantize
from cake_jit.families.fp8_gemm import general, steps
from cake_jit.families.gated_mlp import fp8

LAYERS = {
    "linear": (fp8_linear, lambda draw, tokens: draw.linear(tokens, 272, 136)),
    "mlp": (gated_mlp, lambda draw, tokens: draw.mlp(tokens, 272, 144)),
    "experts": (moe_experts, lambda draw, tokens: draw.experts(tokens, 272, 128)),
}
over_layers = pytest.mark.parametrize(("function", "drawn"), LAYERS.values(), ids=LAYERS)


@pytest.mark.parametrize("shape", [(1, 256, 128), (37, 272, 136), (5, 37, 21)], ids=str)
def test_linear(shape, device):
    assert_near(fp8_linear, exact_linear, Draw(device).linear(*shape), ONE_GEMM)


@pytest.mark.slow
def test_linear_in_fp32(device):
    assert_near(fp8_linear, exact_linear, Draw(device, torch.float32).linear(9, 272, 136), 1e-5)


@pytest.mark.parametrize("tokens", [3, 37])
@pytest.mark.parametrize(
    ("width", "merged", "recompute"), [(144, 0, 0), (128, 1, 0), (144, 1, 1), (37, 0, 0)]
)
def test_mlp(tokens, width, merged, recompute, device):
    arguments = Draw(device).mlp(tokens, 272, width, merged)
    found = assert_near(gated_mlp, exact_mlp, arguments, TWO_GEMMS, recompute=recompute)
    assert torch.equal(gated_mlp(**arguments), found["result"])


EXPERTS = {
    "whole blocks": {"width": 128},
    "a block of gate and up": {"width": 80},
    "interleaved": {"width": 128, "interleaved": True},
    "ungated": {"width": 136, "gated": False},
}


@pytest.mark.parametrize("tokens", [2, 50])
@pytest.mark.parametrize("layout", EXPERTS.values(), ids=EXPERTS)
@pytest.mark.slow
def test_experts(layout, tokens, device):
    arguments = Draw(device).experts(tokens, 272, **layout)
    found = assert_near(moe_experts, exact_experts, arguments, 2 * TWO_GEMMS)
    assert not found["weights"][(arguments["ids"] < 0) | (arguments["ids"] > 5)].any()


def test_the_general_experts_with_one_busy_expert_a_few_tiles_at_a_time(device, monkeypatch):
    monkeypatch.setattr(steps, "kernel_for", lambda *_: None)
    monkeypatch.setattr(general, "_MOST_DEQUANTIZED", 2 * 256 * 144)
    arguments = Draw(device).experts(50, 144, 128)
    arguments["ids"][3:] = 5
    assert_near(moe_experts, exact_experts, arguments, TWO_GEMMS)


@pytest.mark.parametrize("layout", [*list(EXPERTS)[:3], "transposed", "odd widths"])
@pytest.mark.slow
def test_experts_train_in_fp8(layout, device):
    sizes = {"hidden": 272} | EXPERTS.get(layout, {"width": 128})
    sizes |= {"hidden": 133, "width": 75} if layout == "odd widths" else {}
    arguments = Draw(device).experts(150, frozen=False, **sizes)
    if layout == "transposed":
        arguments |= {n: t.mT.contiguous().mT for n, t in arguments.items() if "_weight" in n}
    found = assert_near(moe_experts, exact_experts, arguments, IN_FP8, precision="fp8")
    native = outcome(moe_experts, arguments)
    for name in ("result", "x"):  # so it was FP8
        assert relative_error(found[name], native[name].double()) > 0.02
    assert not found["gate_up_weight"][2].any()
    assert found["down_weight"].stride() == native["down_weight"].stride()
    assert torch.equal(moe_experts(**arguments, precision="fp8"), found["result"])


@pytest.mark.parametrize("tokens", [0, 20])
@pytest.mark.slow
def test_experts_in_fp8_compile(tokens, device):
    arguments = Draw(device).experts(tokens, 144, 128, frozen=False, precision="fp8")
    backend = "inductor" if device.type == "cuda" and tokens else "aot_eager"
    compiled = torch.compile(moe_experts, fullgraph=True, backend=backend)
    expected = outcome(moe_experts, arguments)
    torch.testing.assert_close(outcome(compiled, arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [3, 37])
@pytest.mark.parametrize("layout", ["column_major", "column_major_aligned", "linear", "packed"])
@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_quantized_x_gives_what_its_values_do(name, layout, tokens, device):
    function, drawn = LAYERS[name]
    arguments = drawn(Draw(device), tokens)
    x, scaling = (
        arguments.pop("x")[None],
        {"format": "fp8_block", "pow2_scales": layout == "packed"},
    )
    found = outcome(function, arguments | {"x": quantize(x, scale_layout=layout, **scaling)})
    plain = quantize(x, **scaling) if layout == "packed" else x
    expected = outcome(function, arguments | {"x": plain})
    for name, each in found.items():
        assert (each.shape, each.dtype) == (expected[name].shape, torch.bfloat16)
        assert relative_error(each, expected[name].double()) < ONE_GEMM


@pytest.mark.parametrize("name", ["linear", "mlp"])
@pytest.mark.slow
def test_the_dtype_of_a_quantized_x_and_autocast(name, device):
    function, drawn = LAYERS[name]
    wide = drawn(Draw(device, torch.float32), 5)
    narrow = {n: t.bfloat16() if torch.is_tensor(t) else t for n, t in wide.items()}
    q = quantize(narrow["x"], format="fp8_block")
    with torch.autocast(device.type, torch.bfloat16):
        results = function(**wide), function(**wide | {"x": q})
    assert torch.equal(results[0], function(**narrow))
    assert torch.equal(results[1], function(**narrow | {"x": q}))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert compiled(**wide | {"x": q}, dtype=torch.float32).dtype == torch.float32


@over_layers
@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_stays_in_its_token(function, drawn, tokens, value, device):
    arguments = drawn(Draw(device), tokens)
    clean = function(**arguments)
    arguments["x"][1, 270] = value
    found, others = function(**arguments), torch.arange(tokens) != 1
    assert found[1].isnan().all()
    assert torch.equal(found[others], clean[others])


@over_layers
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda c, s: (c, s.mT[..., :1, :]), ValueError, "scales of {} must have shape"),
        (lambda c, s: (c, s.bfloat16()), TypeError, "scales of {} must have dtype float32"),
        (lambda c, s: (c, s.to("meta")), ValueError, "scales of {} must be on cpu"),
        (lambda c, s: (c.float(), s), TypeError, "codes of {} must have dtype float8_e4m3fn"),
        (lambda c, s: (c[None], s), ValueError, "codes of {} must have . dimensions"),
        (lambda c, s: (c[..., :-8], s), ValueError, "weight must have shape"),
        (lambda c, s: (c.requires_grad_(), s), ValueError, "codes of {} must not require grad"),
        (lambda c, s: (c, s.requires_grad_()), ValueError, "scales of {} must not require grad"),
        (lambda c, s: c.bfloat16(), TypeError, "{} must be a pair"),
        (lambda c, s: Quantized(c, c, s, s), TypeError, "{} must be a pair, such as .row_output"),
    ],
)
def test_a_bad_weight_is_named(function, drawn, change, error, words):
    arguments = drawn(Draw("cpu"), 2)
    name = "weight" if function is fp8_linear else "down_weight"
    with pytest.raises(error, match=words.format(name)):
        function(**arguments | {name: change(*arguments[name])})


@over_layers
def test_codes_alone_and_16_bit_weights_among_pairs_are_named(function, drawn):
    arguments = drawn(Draw("cpu"), 2)
    codes = {name: each[0] for name, each in arguments.items() if isinstance(each, tuple)}
    first = next(iter(codes))
    for given in (codes, {first: codes[first].bfloat16()}):
        with pytest.raises(TypeError, match=f"{first} must be a pair"):
            function(**arguments | given)


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_under_autocast_a_result_has_the_dtype_that_was_asked_for(name):
    function, drawn = LAYERS[name]
    wide = drawn(Draw("cpu", torch.float32), 5)
    q = quantize(wide["x"].bfloat16(), format="fp8_block")
    with torch.autocast("cpu", torch.bfloat16):
        for arguments in (wide, wide | {"x": q}):
            assert torch.equal(function(**arguments, dtype=torch.bfloat16), function(**arguments))
        with pytest.raises(TypeError, match=r"dtype must be None or x's, torch\.bfloat16"):
            function(**wide, dtype=torch.float32)


def test_other_bad_arguments_are_named():
    draw = Draw("cpu")
    x, weight, _ = draw.linear(2, 272, 136).values()
    with pytest.raises(ValueError, match=r"x.row_scales must have shape \[2, 3\]"):
        fp8_linear(quantize(x, format="fp8_block")._replace(row_scales=torch.ones(2, 1)), weight)
    with pytest.raises(TypeError, match="dtype must be None or x's"):
        fp8_linear(x, weight, dtype=torch.float16)
    with pytest.raises(TypeError, match="dtype must be bfloat16, float16 or float32"):
        fp8_linear(quantize(x, format="fp8_block"), weight, dtype=torch.int8)
    with pytest.raises(ValueError, match="down_weight must have widths that 8 divides"):
        moe_experts(**draw.experts(2, 16, 12))


def test_weights_that_require_grad_serve_inference():
    x, weight, _ = Draw("cpu").linear(2, 272, 136).values()
    with torch.no_grad():
        found = fp8_linear(x, tuple(map(torch.nn.Parameter, weight)))
    assert torch.equal(found, fp8_linear(x, weight))


@pytest.mark.slow
def test_training_copies_no_16_bit_weight(device, monkeypatch):
    draw, joined = Draw(device), []
    shapes = {"gate_weight": (384, 256), "up_weight": (384, 256), "down_weight": (256, 384)}
    arguments = {"x": draw.normal(131, 256)} | {n: draw.weight(*s) for n, s in shapes.items()}
    merged = torch.cat([arguments["gate_weight"], arguments["up_weight"]])
    as_one = arguments | {"gate_weight": merged, "up_weight": None}
    expected, cat = outcome(gated_mlp, as_one, precision="fp8"), torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts, *dim: joined.extend(parts) or cat(parts, *dim))
    found = outcome(gated_mlp, arguments, precision="fp8")
    assert torch.bfloat16 not in {each.dtype for each in joined}
    found["gate_weight"] = cat([found["gate_weight"], found.pop("up_weight")])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_training_goes_on_where_the_kernels_are_not_prebuilt(device, monkeypatch):
    def missing(form, *_):
        raise NotPrebuiltError(form)

    monkeypatch.setattr(steps, "kernel_for", missing)
    monkeypatch.setattr(fp8, "_has_kernels", fp8._has_kernels.__wrapped__)
    draw = Draw(device)
    weights = {f"{name}_weight": draw.weight(128, 128) for name in ("gate", "up", "down")}
    assert_near(
        gated_mlp, exact_mlp, {"x": draw.normal(70, 128)} | weights, IN_FP8, precision="fp8"
    )
