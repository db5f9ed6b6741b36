"""The convergence of small models, with the kernels that the routes keep for many tokens."""

import collections

import pytest
import torch
from nn import test_convergence
from nn.models import FAMILIES

from cake_jit.families.gated_mlp import kernels

WHOLE_MLPS = [name for name, family in FAMILIES.items() if "gated_mlp" in family.how]


@pytest.fixture
def launches(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    counts, find = collections.Counter(), kernels._find

    def find_for_many(form, device, tokens, *options):
        if not (found := find(form, device, 8192, *options)):
            return None
        return found[0], lambda *arguments: (counts.update(found[:1]), found[1](*arguments))

    monkeypatch.setattr(kernels, "_find", find_for_many)
    return counts


@pytest.mark.gpu
@pytest.mark.parametrize("family", WHOLE_MLPS)
def test_bf16_is_as_close_to_fp32_as_eager_is(family, launches):
    test_convergence.test_bf16_is_as_close_to_fp32_as_eager_is(family, "cuda")
    assert launches["gated_gemm.fwd"] >= 6 * 32
    assert launches["gated_gemm.bwd"] >= 6 * 32
