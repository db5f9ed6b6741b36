"""A norm quantizes for the FP8 layers after it, unless anything else may read its result."""

import pytest
import torch
from nn.fp8_checks import LAYER, assert_as_unpatched, distance, doubling_input, quantizing_norms
from nn.fp8_models import fp8_model, logits_of, patched_fp8_model
from nn.models import batches
from torch import nn

import cake_jit


@torch.no_grad()
def test_a_layer_quantizes_four_times(device, launches):
    model, report = patched_fp8_model("qwen3", device, torch.bfloat16)
    assert report.patched[LAYER].endswith(
        "; input_layernorm quantizes for q_proj, k_proj, v_proj"
        "; post_attention_layernorm quantizes for mlp"
    )
    assert report.patched[f"{LAYER}.mlp"] == "gated_mlp, silu, FP8 weights"
    model(batches(device)[0].repeat(16, 1))  # too many for kernels that quantize as they load
    assert quantizing_norms(launches) == (1, 3)
    assert launches["gated_act.fp8_block_quantize_row"] == 2  # for o_proj
    assert launches["gated_act.fp8_block_fwd_row"] <= 2  # or in the GEMM's epilogue
    assert launches["rms_norm.fwd"] + launches["rms_norm.add_fwd"] == 1  # for the head


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["", "self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj", "mlp.act_fn"]
)
@torch.no_grad()
def test_a_hook_gets_a_tensor_and_may_change_it_in_place(name):
    model, report = patched_fp8_model("qwen3")
    before = logits_of(model)
    with doubling_input(model.model.layers[1].get_submodule(name)):
        assert_as_unpatched(model)
        assert distance(logits_of(model), before) > 0.05
    assert not name or "has a hook" in report.fallbacks[LAYER]
    assert logits_of(model).equal(before)


@torch.no_grad()
def test_a_norm_that_is_hooked_or_called_alone_returns_a_tensor():
    model, _ = patched_fp8_model("qwen3")
    norm = model.model.layers[1].input_layernorm
    assert norm(torch.ones(2, 192)).dtype == torch.float32
    norm.register_forward_hook(lambda _, args, result: 2 * result)
    assert_as_unpatched(model)


@torch.no_grad()
def test_recorded_outputs_are_no_fallback(launches):
    model, _ = patched_fp8_model("qwen3", strict=True)
    expected = logits_of(model)
    assert model(batches("cpu")[0], output_hidden_states=True).logits.equal(expected)
    assert sum(quantizing_norms(launches)) == 8
    model.model.layers[1].self_attn.register_forward_hook(lambda *_: None, with_kwargs=True)
    with pytest.raises(cake_jit.CakeJitError, match="its self_attn has a hook"):
        logits_of(model)


class Changing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        x *= 2
        return self.inner(x)


class Gated(Changing):
    def forward(self, x):
        return self.inner(x) * x.sigmoid()


class Capturing(Changing):
    def forward(self, x):
        def again():
            return self.inner(x) + x

        y = self.inner(x)
        return y + again()


class Passing(Changing):
    def forward(self, x):
        return self.inner(x).view(x.size(0), *x.shape[1:]).to(x.device, x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Changing, Gated, Capturing, Passing])
@pytest.mark.parametrize("is_late", [False, True])
@torch.no_grad()
def test_a_norm_quantizes_only_if_nothing_else_reads_it(wrapper, is_late, launches):
    model = patched_fp8_model("qwen3")[0] if is_late else fp8_model("qwen3")
    model.model.layers[1].mlp = wrapper(model.model.layers[1].mlp)
    if not is_late:
        cake_jit.patch(model, strict=True)
    assert_as_unpatched(model)
    assert sum(quantizing_norms(launches)) == 3 + (wrapper is Passing and not is_late)
