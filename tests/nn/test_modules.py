"""`nn.GatedMLP`."""

import pytest
import torch
from nn.models import build

from cake_jit import Activation
from cake_jit.nn import GatedMLP


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("family", "keywords"),
    [
        ("llama", {"bias": True}),
        ("phi3", {"merged": True, "recompute": True}),
        ("gemma", {"activation": Activation("gelu_tanh")}),
    ],
)
def test_it_stands_in_for_a_models_mlp(family, keywords, dtype, device, ops):
    theirs = build(family, device, dtype).model.layers[0].mlp
    ours = GatedMLP(32, 48, **keywords, device=device, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 32, device=device, dtype=dtype, requires_grad=True)

    def run(module):
        y = module(x)
        return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])

    torch.testing.assert_close(run(ours), run(theirs))
    assert ops == ({"gated_mlp": 1} if dtype == torch.float32 else {})


def test_a_hooked_layer_is_called(ops):
    module, x = GatedMLP(8, 12), torch.randn(3, 8)
    expected = 2 * module(x)
    module.up_proj.register_forward_hook(lambda layer, inputs, y: 2 * y)
    torch.testing.assert_close(module(x), expected)
    assert ops == {"gated_mlp": 1, "gated_act": 1}


def test_it_prints_its_settings():
    module = GatedMLP(8, 12, activation=Activation(limit=7), precision="fp8")
    assert "silu(limit=7), precision='fp8', recompute=False" in repr(module)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"hidden_size": 8.0}, TypeError, "hidden_size must be an integer, got float"),
        ({"intermediate_size": 0}, ValueError, "intermediate_size must be positive, got 0"),
        ({"activation": "mish"}, ValueError, "activation.*mish"),
        ({"merged": "no"}, TypeError, "merged must be True or False"),
        ({"precision": "int8"}, ValueError, "precision.*int8"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        GatedMLP(**{"hidden_size": 8, "intermediate_size": 12} | keywords)
