"""transformers' `use_kernels`, with the real `kernels` package and layers of our own making."""

import collections
import pickle

import kernels
import pytest
import torch
from hosts.kernels_run import kernels_run
from nn.models import assert_same_step, batches, build, loss_of
from transformers.integrations import hub_kernels
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import cake_jit

pytestmark = pytest.mark.hosts
hub_calls = collections.Counter()


class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        hub_calls["norm"] += 1
        return LlamaRMSNorm.forward(self, hidden_states)


class Rope(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        hub_calls["rope"] += 1
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        halves = [each.chunk(2, -1) for each in (q, k)]
        return [torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin for a, b in halves]


class Repository(kernels.LocalLayerRepository):
    def __init__(self, layer):
        super().__init__(None, layer_name=layer.__name__)
        self.load = lambda: layer


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """In place of transformers' own mapping, which would download kernels."""
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)
    mapping = {"RMSNorm": {"cpu": Repository(Norm)}, "rotary_pos_emb": {"cpu": Repository(Rope)}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        yield


def ran(model):
    hub_calls.clear()
    with kernels_run() as counts:
        loss_of(model, batches("cpu")[0])
    return counts + hub_calls


@pytest.mark.parametrize("patch_first", [True, False])
def test_ours_run_beside_the_hubs_others(patch_first):
    model = build()
    if not patch_first:
        model.use_kernels = True
    report = cake_jit.patch(model, rope=False, strict=True)
    if patch_first:
        model.use_kernels = True
    for switch in (model.train, model.eval, model.train):
        assert ran(switch()) == {"gated_mlp": 1, "rms_norm": 3, "rope": 1}
    assert_same_step(model, build())
    assert (len(report.patched), report.fallbacks) == (7, {})

    cake_jit.patch(model, strict=True)
    assert ran(model.eval()) == {"gated_mlp": 1, "rms_norm": 3}

    cake_jit.unpatch(model)
    assert ran(model) == {"norm": 3, "rope": 1}


def test_ours_stay_when_the_hubs_are_turned_off():
    model = build()
    model.use_kernels = True
    report = cake_jit.patch(model)
    model.use_kernels = False
    assert (ran(model.train()), report.fallbacks) == ({"gated_mlp": 1, "rms_norm": 3}, {})


def test_a_pickled_norm_that_covers_the_hubs_can_still_fall_back():
    model, x = build(), torch.randn(2, 32, dtype=torch.float64)
    model.use_kernels = True
    cake_jit.patch(model)
    del model.model.norm._kernel_repo  # this test's, which has a lambda
    norm = pickle.loads(pickle.dumps(model.model.norm))
    torch.testing.assert_close(norm(x), build().model.norm(x))
