"""A call's answer depends on its arguments, and not on the calls before it."""

import numpy as np
import pytest
import torch
from support import as_bits, assert_same

import cake_jit
from cake_jit import Activation, reference
from cake_jit.ops import eager

X = torch.linspace(-3, 3, 4 * 256).view(4, 256).bfloat16()
TARGET, ENDS = torch.arange(4), torch.tensor([1, 3], dtype=torch.int32)
ROW = {"format": "fp8_row"}
REAL = {
    "rms_norm eps": lambda n: cake_jit.rms_norm(X, X[0], n),
    "add_rms_norm weight_offset": lambda n: cake_jit.add_rms_norm(X, X, X[0], weight_offset=n)[0],
    "rms_norm_quantize eps": lambda n: cake_jit.rms_norm_quantize(X, X[0], n, **ROW)[2],
    "add_rms_norm_quantize amax_floor": lambda n: cake_jit.add_rms_norm_quantize(
        X, X, X[0], amax_floor=n, **ROW
    )[0][2],
    "quantize amax_floor": lambda n: cake_jit.quantize(X / 4, amax_floor=n, **ROW)[2],
    "gated_act_quantize amax_floor": lambda n: cake_jit.gated_act_quantize(X, amax_floor=n, **ROW)[
        2
    ],
    "gated_act limit": lambda n: cake_jit.gated_act(X, activation=Activation(limit=n)),
    **{
        f"cross_entropy {name}": lambda n, name=name: cake_jit.cross_entropy(X, TARGET, **{name: n})
        for name in ("label_smoothing", "logit_scale", "softcap", "z_loss")
    },
}
INTEGER = {
    "ignore_index": lambda n: cake_jit.linear_cross_entropy(X, X, TARGET, ignore_index=n),
    "expert_alignment": lambda n: cake_jit.quantize(X, expert_ends=ENDS, expert_alignment=n, **ROW)[
        2
    ],
}


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    monkeypatch.setattr(eager, "_plans", {})


@pytest.fixture(params=["eager", "op"])
def way(request):
    with torch.overrides.BaseTorchFunctionMode() if request.param == "op" else torch.enable_grad():
        yield


@pytest.mark.parametrize("case", REAL)
def test_numpy_scalars_are_numbers_and_a_bool_is_not(way, case):
    call, name = REAL[case], case.split()[1]
    for _ in ("cold", "warm"):
        with pytest.raises(TypeError, match=f"{name} must be a number, got bool"):
            call(True)
        for scalar in (np.float32(0.5), np.float16(0.25), np.int64(1)):
            assert torch.equal(call(scalar), call(float(scalar)))


@pytest.mark.parametrize("name", INTEGER)
def test_numpy_integers_are_integers_and_a_float_is_not(way, name):
    call = INTEGER[name]
    for _ in ("cold", "warm"):
        with pytest.raises((TypeError, ValueError), match=f"{name} must be an integer"):
            call(2.0)
        assert torch.equal(call(np.int32(2)), call(2))


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (REAL["rms_norm eps"], np.float32),
        (REAL["gated_act limit"], np.float64),
        (REAL["cross_entropy softcap"], np.float32),
        (INTEGER["ignore_index"], np.int64),
        (INTEGER["expert_alignment"], np.int64),
        (INTEGER["expert_alignment"], np.int32),
        (REAL["rms_norm eps"], np.float64),
    ],
)
@pytest.mark.filterwarnings("error:Dynamo")
def test_numpy_scalars_in_compiled_code(call, kind):
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=kind in (np.float64, np.int64))
    for value in (1, 2):
        assert torch.equal(compiled(kind(value)), call(value))


def test_equal_activations_give_the_same_bits():
    gate = torch.ones(1, 8)
    results = []
    for zero in (0.0, -0.0):
        eager._plans.clear()
        results.append(cake_jit.gated_act(gate, activation=Activation(gate_scale=zero)))
    assert torch.equal(*map(as_bits, results))


@pytest.mark.parametrize("field", ["col_output", "col_scales"])
@pytest.mark.parametrize(
    "call",
    [
        lambda module: module.quantize(X),
        lambda module: module.silu_and_mul_mxfp8_quantize(X),
        lambda module: module.rms_norm_quantize(X, None),
    ],
    ids=["quantize", "six forms", "norm"],
)
def test_resizing_an_empty_side_leaves_later_calls_alone(call, field):
    for change in (lambda t: t.resize_(5), lambda t: t.unsqueeze_(0)):
        change(getattr(call(cake_jit), field))
        assert_same(call(cake_jit), call(reference))


HUGE = torch.empty(0, 2**31, dtype=torch.bfloat16)
TALL, NARROW = HUGE.t(), torch.empty(0, 0, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cake_jit.cross_entropy(HUGE, TARGET[:0]), "logits .* 2^30 rows and 2^30 columns"),
        (lambda: cake_jit.linear_cross_entropy(NARROW, TALL, TARGET[:0]), "weight .* 2^30 rows"),
        (lambda: cake_jit.reproducible_linear(HUGE, HUGE), "x .* 2^30 rows and 2^30 columns"),
        (lambda: cake_jit.reproducible_linear(NARROW, TALL), "weight .* 2^30 rows and 2^30 col"),
        (lambda: cake_jit.quantize(HUGE), "x .* 2^31 - 2^16 rows and columns"),
        (lambda: cake_jit.rms_norm(HUGE, None), "x .* 2^21 columns"),
        (lambda: cake_jit.rms_norm(TALL, None), "x .* 2^30 rows and 2^21 columns"),
    ],
)
def test_a_size_of_2_to_the_31_names_the_limit(call, words):
    words = words.replace("^", r"\^").replace(".*", "must have at most")
    with pytest.raises(ValueError, match=f"^{words}.*got shape .*2147483648"):
        call()
