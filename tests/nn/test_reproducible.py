"""`patch(reproducible=True)`."""

import copy
import pickle

import pytest
import torch
from nn.models import attributes, batches, build
from torch import nn

import cake_jit
from cake_jit.families.reproducible_linear.op import reproducible_linear


def layer(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Linear(200, 24, dtype=dtype)


def patched(module):
    assert cake_jit.patch(module, reproducible=True).patched
    return module


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_a_layer_has_the_same_bits_alone_in_a_batch_and_on_the_cpu(dtype, device):
    module, x = patched(layer()), torch.randn(33, 200).to(dtype)
    expected = reproducible_linear(x, module.weight, module.bias).to(dtype)
    module, x = module.to(device), x.to(device)
    for found in (module(x), torch.stack([module(row) for row in x])):
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)
    assert module.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "phi3"])
@torch.no_grad()
def test_an_mlp_has_the_same_bits_alone_and_in_a_batch(family, device, ops, products):
    mlp = build(family, device, torch.bfloat16).model.layers[0].mlp
    report = cake_jit.patch(mlp, reproducible=True)
    assert report.patched[""] == "gated_act, silu; its layers are still called"
    x = torch.randn(33, 32, device=device, dtype=torch.bfloat16)
    assert mlp(x).equal(torch.cat([mlp(row) for row in x.split(1)]))
    assert ops == {"gated_act": 34}
    assert products.total() == 34 * (len(report.patched) - 1)


@torch.no_grad()
def test_a_model_its_copy_and_unpatch(device, products):
    model, (tokens,) = build(device=device, dtype=torch.bfloat16).eval(), batches(device)
    expected, before = model(tokens).logits, attributes(model)
    assert not cake_jit.patch(model, reproducible=True).skipped
    found = model(tokens).logits
    assert products.total() == 4 + 3 + 1
    assert (found - expected).norm() <= 4 * 2**-8 * expected.norm()
    assert pickle.loads(pickle.dumps(model))(tokens).logits.equal(found)
    assert products.total() == 2 * 8
    cake_jit.unpatch(model)
    assert attributes(model) == before


def test_a_second_patch_turns_it_off():
    mlp = patched(build(dtype=torch.bfloat16).model.layers[0].mlp)
    assert cake_jit.patch(mlp).patched == {"": "gated_mlp, silu"}


def test_what_the_kernel_cannot_do_is_an_error():
    module, x = patched(layer()), torch.randn(3, 200)
    with pytest.raises(ValueError, match=r"no gradient.*torch\.no_grad"):
        module(x)
    with torch.no_grad(), pytest.raises((TypeError, ValueError), match=r"weight.*float32"):
        module.float()(x)


@torch.no_grad()
def test_other_layers_are_reported_and_hooks_run():
    hooked, foreign, wrapped = layer(), layer(), layer()
    hooked.register_forward_hook(lambda _, x, y: 2 * y)
    foreign.__class__ = type("Foreign", (nn.Linear,), {})
    wrapped.forward = copy.deepcopy(wrapped).forward
    others = [layer(torch.float32), foreign, wrapped, nn.Conv1d(2, 2, 1), nn.Embedding(2, 2)]
    report = cake_jit.patch(nn.ModuleList([hooked, *others]), embedding=False, reproducible=True)
    assert list(report.patched) == ["0"]
    assert "its hooks still run" in report.patched["0"]
    reasons = ["torch.float32", "Foreign, not nn.Linear", "already replaced", "Conv1d"]
    for why, found in zip(reasons, report.skipped.values(), strict=True):
        assert why in found
    x = torch.randn(3, 200)
    assert hooked(x).equal(2 * reproducible_linear(x, hooked.weight, hooked.bias))
