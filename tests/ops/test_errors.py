"""Bad arguments are named, by the functions and by the binding, and nothing is written."""

import pytest
import torch
from support import BWD_BOTH, FWD_ROW, Guarded, as_bytes, bind_all, normals

import cake_jit
from cake_jit import Quantized

NAMES = ["gated_input", "grad_output", *Quantized._fields]

# The argument, how to spoil it, the error, and words of the message.
FAULTS = [
    ("gated_input", lambda t: t.float(), TypeError, "dtype bfloat16, got float32"),
    ("gated_input", lambda t: t.half(), TypeError, "dtype bfloat16, got float16"),
    ("gated_input", lambda t: None, TypeError, "be a tensor"),
    ("gated_input", lambda t: 3, TypeError, "be a tensor, got int"),
    ("gated_input", lambda t: t[0], ValueError, r"at least 2 dimensions, got shape \[128\]"),
    ("gated_input", lambda t: t[0, 0], ValueError, r"at least 2 dimensions, got shape \[\]"),
    ("gated_input", lambda t: t[:, :96], ValueError, "K a multiple of 32, got .*96"),
    ("gated_input", lambda t: t[:, :65], ValueError, "K a multiple of 32, got .*65"),
    ("grad_output", lambda t: t.float(), TypeError, "dtype bfloat16, got float32"),
    ("grad_output", lambda t: None, TypeError, "be a tensor"),
    ("grad_output", lambda t: t[1:], ValueError, r"shape \[48, 64\], got shape \[47, 64\]"),
    ("grad_output", lambda t: t[None], ValueError, r"shape \[48, 64\], got shape \[1, 48, 64\]"),
    ("row_output", as_bytes, TypeError, "dtype float8_e4m3fn, got uint8"),
    ("row_output", lambda t: t[1:], ValueError, r"shape \[48, 128\], got shape \[47, 128\]"),
    ("row_output", lambda t: t.as_strided(t.shape, (1, 48)), ValueError, "be contiguous"),
    ("row_output", lambda t: t[:1].expand(t.shape), ValueError, r"got strides \[0, 1\]"),
    ("row_output", lambda t: 1.5, TypeError, "be a tensor"),
    ("col_output", lambda t: t.as_strided(t.shape, (128, 1)), ValueError, r"strides \[1, 48\]"),
    ("col_output", lambda t: t.t(), ValueError, r"shape \[48, 128\]"),
    ("row_scales", lambda t: t.view(torch.int8), TypeError, "float8_e8m0fnu or uint8, got int8"),
    ("row_scales", lambda t: t[:48], ValueError, r"shape \[128, 4\], got shape \[48, 4\]"),
    ("col_scales", lambda t: t[1:], ValueError, r"shape \[512\], got shape \[511\]"),
    ("col_scales", lambda t: t[:0], ValueError, r"shape \[512\], got shape \[0\]"),
]


def function(x, grad, *out):
    return BWD_BOTH.call(x, grad, out=out)


@pytest.fixture(params=["function", "binding"])
def call(request, device):
    if request.param == "function":
        return function
    binding = cake_jit.load(BWD_BOTH.name, device, 48 * 64)
    return lambda *tensors: binding(*BWD_BOTH.arguments(*tensors))


class Arguments(dict):
    def __init__(self, device):
        inputs = normals(48, 64, device)
        self.buffers = Guarded(BWD_BOTH.call(*inputs))
        super().__init__(zip(NAMES, (*inputs, *self.buffers.out), strict=True))

    def refused(self, call, error, pattern):
        if call is not function:
            pattern = pattern.replace("gated_input", "x")
        with pytest.raises(error, match=pattern):
            call(*self.values())
        self.buffers.assert_untouched()


@pytest.mark.parametrize(("name", "spoil", "error", "words"), FAULTS)
def test_bad_argument(call, device, name, spoil, error, words):
    arguments = Arguments(device)
    arguments[name] = spoil(arguments[name])
    arguments.refused(call, error, f"{name} must .*{words}")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES[1:])
def test_mixed_devices(call, device, name):
    arguments = Arguments(device)
    arguments[name] = arguments[name].to("cpu" if device.type == "cuda" else "cuda")
    arguments.refused(call, ValueError, f"{name} must be on {device}, got c")


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_meta_tensor_among_real_ones(device, name):
    arguments = Arguments(device)
    arguments[name] = arguments[name].to("meta")
    arguments.refused(function, ValueError, f"{name} must be on {device}, got meta")


@pytest.mark.parametrize("other", ["gated_input", "grad_output", "row_output", "row_scales"])
def test_overlapping_output(call, device, other):
    arguments = Arguments(device)
    arguments["col_scales"] = as_bytes(arguments[other]).flatten()[-512:]
    before = as_bytes(arguments[other]).clone()
    arguments.refused(call, ValueError, f"must not overlap {other}|{other} must not overlap")
    assert torch.equal(as_bytes(arguments[other]), before)


def test_a_buffer_for_a_disabled_side(device):
    x, _ = normals(32, 32, device)
    out = (None, torch.empty(32, 32, dtype=torch.float8_e4m3fn, device=device), None, None)
    with pytest.raises(ValueError, match=r"col_output must .* when colwise=False"):
        FWD_ROW.call(x, None, out=out)
    q = FWD_ROW.call(x, None)
    with pytest.raises(ValueError, match=r"col_output must .* when colwise=False"):
        cake_jit.load(FWD_ROW.name, device, 1024)(
            *FWD_ROW.arguments(x, None, q.row_output, out[1], q.row_scales, None)
        )


def test_the_binding_counts_arguments_and_takes_only_even_rows(device):
    x, _ = normals(64, 32, device)
    binding, q = cake_jit.load(FWD_ROW.name, device, 1), FWD_ROW.call(x, None)
    with pytest.raises(TypeError, match="got 2 arguments"):
        binding(x, q.row_output)
    with pytest.raises(ValueError, match=r"x must have dense.* got strides \[1, 64\]"):
        binding(*FWD_ROW.arguments(x.t(), None, *q))
    with pytest.raises(TypeError, match="row_output must be a tensor"):
        binding(*FWD_ROW.arguments(x, None, None, None, None, None))
    with pytest.raises(ValueError, match="x must have at most"):
        binding(*FWD_ROW.arguments(x[:1].expand(2**31, 64), None, *q))


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"rowwise": False}, ValueError, "rowwise and colwise"),
        ({"out": torch.empty(4)}, TypeError, "out must be a Quantized"),
        ({"out": "abcd"}, TypeError, "out must be a Quantized"),
        ({"out": (None, None)}, ValueError, "out must have four entries"),
        ({"out": ()}, ValueError, "out must have four entries"),
        ({"out": (None, 0, None, None)}, TypeError, "out.col_output must be a tensor or None"),
    ],
)
def test_bad_keywords(keywords, error, words):
    x, _ = normals(4, 32)
    FWD_ROW.call(x, None)
    with pytest.raises(error, match=words):
        cake_jit.silu_and_mul_mxfp8_quantize(x, **keywords)


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_dtype_is_refused_before_anything_is_built(name, empty_cache):
    inputs = normals(48, 64)
    arguments = dict(zip(NAMES, (*inputs, *BWD_BOTH.expected(*inputs)), strict=True))
    x, grad, *out = (arguments | {name: arguments[name].float()}).values()
    with pytest.raises(TypeError, match=name):
        BWD_BOTH.call(x, grad, out=out)
    assert not empty_cache.exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_nested_tensors():
    x, _ = normals(4, 32)
    FWD_ROW.call(x, None)
    for odd in (x.to_sparse(), torch.nested.nested_tensor([x, x[:2]])):
        with pytest.raises(TypeError, match="gated_input must be a dense tensor"):
            FWD_ROW.call(odd, None)


@pytest.mark.gpu
def test_a_tile_that_needs_too_much_shared_memory():
    program = BWD_BOTH.program("sm_90a", tile_rows=256, tile_cols=256, rows_per_thread=8)
    with pytest.raises(cake_jit.RouteError, match=r"bytes of shared memory .* smaller tile"):
        bind_all([program], torch.device("cuda"))
