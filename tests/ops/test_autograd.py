"""`gated_act` as autograd and its callers meet it."""

import pytest
import torch
from calls import Case
from support import assert_same_values

from cake_jit import gated_act, reference


@pytest.fixture(params=["eager", "op"])
def way(request):
    """Any torch function mode sends calls through the dispatcher."""
    with torch.overrides.BaseTorchFunctionMode() if request.param == "op" else torch.enable_grad():
        yield


def leaf(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize("shape", [(862,), (5, 862), (2, 3, 4, 16), (0, 8), (3, 0)])
@pytest.mark.parametrize("layout", ["merged", "interleaved", "apart"])
def test_shapes_and_layouts(device, way, shape, layout):
    x = leaf(device, *shape)
    inputs = x.tensor_split(2, -1) if layout == "apart" else [x]
    keywords = {"interleaved": layout == "interleaved"}
    result = gated_act(*inputs, **keywords)
    grad = torch.randn_like(result)
    result.backward(grad)
    assert_same_values(result, reference.gated_act(x, **keywords))
    assert_same_values(x.grad, reference.gated_act_backward(x, grad_output=grad, **keywords))


def test_backward_may_run_twice_after_the_output_was_changed(device, way):
    gate, up = leaf(device, 8, 64), leaf(device, 8, 64)
    before = [gate.detach().clone(), up.detach().clone()]
    result = gated_act(gate, up)
    assert not result._is_view()
    loss = result.mul_(2).sum() + (gate * up).sum()
    first = torch.autograd.grad(loss, [gate, up], retain_graph=True)
    second = torch.autograd.grad(loss, [gate, up])
    assert all(map(torch.equal, (*first, gate, up), (*second, *before)))
    ours = reference.gated_act_backward(gate, up, grad_output=torch.full_like(up, 2))
    assert torch.equal(torch.cat(first, 1), ours + torch.cat([up, gate], 1))


def test_only_the_inputs_are_kept(device, way):
    gate, up, kept = leaf(device, 64, 8).t(), leaf(device, 8, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        gated_act(gate, up)
    assert [t.data_ptr() for t in kept] == [gate.data_ptr(), up.data_ptr()]


def test_a_changed_input_is_noticed(device, way):
    x = leaf(device, 4, 16) * 1
    result = gated_act(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_gradient_of_row_weights_with_no_columns_is_zero(device):
    x = torch.empty(3, 0, device=device)
    keywords = {"grad_output": x, "row_weights": torch.ones(3, device=device)}
    Case("gated_act_backward", x, keywords).check()


def test_the_gradient_of_16_bit_row_weights(device, way):
    x, weights = leaf(device, 6, 3, 200).detach(), leaf(device, 6, 3, 1)
    gated_act(x, row_weights=weights).sum().backward()
    exact = (torch.nn.functional.silu(x[..., :100].double()) * x[..., 100:]).sum(-1, keepdim=True)
    assert weights.grad.dtype == torch.bfloat16
    torch.testing.assert_close(weights.grad.double(), exact, rtol=2**-8, atol=1e-5)


def test_out(device, way):
    x, out = leaf(device, 4, 16), torch.empty(4, 8, device=device, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="out cannot be used when a tensor requires grad"):
        gated_act(x, out=out)
    with torch.no_grad():
        assert gated_act(x, out=out) is out
    assert out._version > 0
    assert_same_values(out, reference.gated_act(x))
