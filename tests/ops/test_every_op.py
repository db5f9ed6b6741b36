"""What all the differentiable ops refuse alike."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad

import cake_jit

WEIGHT, TARGET = torch.ones(16, 16), torch.arange(4)
OPS = {
    "gated_act": cake_jit.gated_act,
    "gated_mlp": lambda x, **more: cake_jit.gated_mlp(x, WEIGHT, WEIGHT, WEIGHT, **more),
    "rms_norm": lambda x, **more: cake_jit.rms_norm(x, None, **more),
    "add_rms_norm": lambda x, **more: cake_jit.add_rms_norm(x, x, None, **more)[0],
    "cross_entropy": lambda x, **more: cake_jit.cross_entropy(x, TARGET, **more),
    "linear_cross_entropy": lambda x: cake_jit.linear_cross_entropy(x, WEIGHT, TARGET),
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("through_the_dispatcher", [False, True])
def test_a_second_derivative(name, through_the_dispatcher):
    mode = torch.device("cpu") if through_the_dispatcher else contextlib.nullcontext()
    with mode, pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.functional.hessian(lambda x: OPS[name](x).sum(), torch.randn(4, 16))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("name", OPS)
def test_a_tangent(name):
    x = torch.randn(4, 16)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(OPS[name], (x,), (x,))
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            OPS[name](forward_ad.make_dual(x, x))
        constant = OPS[name](x)
    assert torch.equal(constant, OPS[name](x))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("gated_act", "interleaved"),
        ("gated_mlp", "recompute"),
        ("rms_norm", "round_before_weight"),
        ("add_rms_norm", "inplace"),
        ("cross_entropy", "inplace"),
    ],
)
def test_text_for_a_flag(name, flag):
    with pytest.raises(TypeError, match=f"{flag} must be True or False, got str"):
        OPS[name](torch.randn(4, 16), **{flag: "false"})
