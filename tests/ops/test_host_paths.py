"""What compiled code and warm calls leave out, and what must still reach them."""

import pytest
import torch
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import cake_jit
from cake_jit import reference
from cake_jit.families.rms_norm.op import NORM, Settings
from cake_jit.ops import eager

SCALE = 2


def norm_op(x):
    return torch.ops.cake_jit.rms_norm.default(x, None, None, None, *Settings(1e-6, 0.0, False))[0]


@pytest.mark.parametrize("grad", [False, True])
def test_without_grad_the_op_skips_the_dispatcher(grad, device, monkeypatch):
    """That would hand the kernel a copy of a negative view."""
    monkeypatch.setattr(eager, "_plans", {})
    x = torch.randn(3, 8, device=device)
    with torch.set_grad_enabled(grad):
        for each in (x, x._neg_view()):
            torch.testing.assert_close(norm_op(each), reference.rms_norm(each, None))
    assert len(eager._plans) == (1 if grad else 2)


@pytest.mark.parametrize("pre_dispatch", [False, True])
@torch.no_grad()
def test_tracers_of_real_tensors_still_see_it(pre_dispatch):
    assert "cake_jit.rms_norm" in make_fx(norm_op, pre_dispatch=pre_dispatch)(torch.ones(3, 8)).code


@torch.no_grad()
def test_it_can_be_functionalized():
    x = torch.randn(3, 8)
    assert torch.equal(
        dispatch_functionalize(lambda x: norm_op(x.clone().add_(1)))(x), norm_op(x + 1)
    )


def test_compiled_code_guards_the_users_state_and_not_our_functions(monkeypatch):
    torch.compiler.reset()
    guards, x = [], torch.randn(3, 8)

    def note(entries):
        guards.extend(each.name for each in entries)
        return [True] * len(entries)

    @torch.compile(backend="eager", fullgraph=True, options={"guard_filter_fn": note})
    def scaled(x):
        return cake_jit.rms_norm(x, None) * SCALE

    scaled(x)
    assert guards
    assert not [name for name in guards if "NORM" in name or "expect_" in name]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert torch.equal(scaled(x), cake_jit.rms_norm(x, None) * 3)


def test_views_of_one_shape_are_told_apart(device):
    whole = torch.randn(4, 32, device=device)
    for x in [whole[:, :16], whole[:, ::2], whole[:, :16]._neg_view()] * 2:
        prepared = NORM.prepare(x, None, None, None, Settings(1e-6, 0.0, False))
        for found in (cake_jit.rms_norm(x, None), prepared(x, None, None, None)[0]):
            assert torch.equal(found, cake_jit.rms_norm(x.resolve_neg().contiguous(), None))
