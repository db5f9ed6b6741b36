"""Activations with no gate, and ReLU. test_every_form.py checks their programs' bits."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, relative_error

import cake_jit
from cake_jit import Activation, act

FUNCTIONS = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    Activation(alpha=1.702): lambda x: x * (1.702 * x).sigmoid(),
}


@pytest.mark.parametrize("activation", FUNCTIONS, ids=str)
def test_values_and_gradients_are_pytorchs(activation, device):
    x, grad = 3 * torch.randn(2, 33, 431, device=device)
    x[0, :2] = torch.tensor([0.0, -0.0])
    exact = x.double().requires_grad_()
    found, expected = act(x.requires_grad_(), activation=activation), FUNCTIONS[activation](exact)
    assert relative_error(found, expected) < 1e-6
    grads = (
        *torch.autograd.grad(found, x, grad),
        *torch.autograd.grad(expected, exact, grad.double()),
    )
    assert relative_error(*grads) < 1e-6


@pytest.mark.parametrize("activation", ["relu", "relu2"])
def test_relu_keeps_a_nan_and_gates(activation, device):
    x = torch.tensor([torch.nan, -torch.inf, torch.inf, -1, 3], device=device)
    expected = FUNCTIONS[activation](x)
    torch.testing.assert_close(act(x, activation=activation), expected, equal_nan=True)
    gated = cake_jit.gated_act(x, torch.full_like(x, 2), activation=activation)
    torch.testing.assert_close(gated, 2 * expected, equal_nan=True)


@pytest.mark.parametrize("tokens", [3, 1100])
def test_an_mlp_gates_with_squared_relu(tokens, device):
    torch.manual_seed(0)
    x, gate, up = (
        torch.randn(rows, 256, device=device).bfloat16() / 4 for rows in (tokens, 256, 256)
    )
    exact = (
        FUNCTIONS["relu2"](x.double() @ gate.double().T) * (x.double() @ up.double().T)
    ) @ up.double().T
    assert relative_error(cake_jit.gated_mlp(x, gate, up, up, activation="relu2"), exact) < 1e-2


def test_quantizing_is_the_same_as_two_calls(device):
    x, grad = torch.randn(2, 64, 96, device=device).bfloat16()
    y = act(x.requires_grad_(), activation="relu2")
    (x_grad,), x = torch.autograd.grad(y, x, grad), x.detach()
    given = {"activation": "relu2", "colwise": True}
    assert_same(cake_jit.act_quantize(x, **given), cake_jit.quantize(y.detach(), colwise=True))
    found = cake_jit.act_quantize_backward(x, grad_output=grad, **given)
    assert_same(found, cake_jit.quantize(x_grad, colwise=True))


def test_a_limit_is_refused():
    with pytest.raises(ValueError, match="activation must have no limit or up_offset"):
        act(torch.ones(4), activation=Activation(limit=7))
