"""Patched models that earlier releases pickled."""

import copy
import pickle

import pytest
import torch
from nn.tiny import TOKENS, every_patch
from support import FIXTURES

import cake_jit


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "patched_model_v1.pt", weights_only=False)


@pytest.mark.parametrize(
    "clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
@torch.no_grad()
def test_it_runs_on_the_kernels_as_it_did(clone, stored, ops, norms, losses, products):
    models, _, outputs = stored
    torch.testing.assert_close(clone(models["loss"])(TOKENS, TOKENS), outputs["loss"])
    assert ops + norms + losses == {
        "gated_mlp": 2,
        "gated_act": 2,
        "rms_norm": 2,
        "linear_cross_entropy": 1,
    }
    found = clone(models["reproducible"])(TOKENS, TOKENS)
    torch.testing.assert_close(found, outputs["reproducible"])
    assert products == {"reproducible_linear": 7}


def test_it_is_patched_again_and_unpatched(stored, ops, losses):
    models, reports, outputs = stored
    model = models["loss"]
    assert reports[0].fallbacks == {}
    assert cake_jit.patch(model, embedding=False, loss=True).patched == reports[0].patched
    torch.testing.assert_close(model(TOKENS, TOKENS), outputs["loss"])
    assert (ops["gated_mlp"], losses.total()) == (2, 1)

    fresh = every_patch()[0]["loss"]
    for each in (model, fresh):
        cake_jit.unpatch(each)
    assert [vars(each).keys() for each in model.modules()] == [
        vars(each).keys() for each in fresh.modules()
    ]
    torch.testing.assert_close(model(TOKENS, TOKENS)["loss"], outputs["loss"]["loss"])
    assert (ops["gated_mlp"], losses.total()) == (3, 1)  # only our own module's
