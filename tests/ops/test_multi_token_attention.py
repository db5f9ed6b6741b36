"""Multi-token attention, against float64."""

import functools
import math

import pytest
import torch
from support import relative_error

from cake_jit import multi_token_attention, reference
from cake_jit.ops.workload import gradients_in_float64, normals

over_kinds = pytest.mark.parametrize("sparse", [False, True])
# PyTorch warns that an even kernel's padding takes a copy.
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@over_kinds
@pytest.mark.parametrize(
    ("length", "weight", "groups", "has_bias"),
    [
        (32, (4, 4, 3, 3), 1, True),
        (37, (6, 2, 5, 1), 2, False),
        (130, (4, 1, 2, 4), 4, True),
        (2, (4, 4, 5, 5), 1, True),
    ],
)
def test_values_and_gradients(length, weight, groups, has_bias, sparse, device):
    normal = normals(device, torch.float32)
    leaves = [normal(3, 4, length, length), normal(*weight)]
    if has_bias:
        leaves.append(normal(weight[0]))
    upstream = normal(3, weight[0], length, length)
    exact = functools.partial(reference.multi_token_attention, groups=groups, sparse=sparse)

    result = multi_token_attention(
        *(each.requires_grad_() for each in leaves), groups=groups, sparse=sparse
    )
    found = [result, *torch.autograd.grad(result, leaves, upstream)]
    expected = [exact(*(each.double() for each in leaves))]
    expected += gradients_in_float64(exact, leaves, [upstream])
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs) <= 1e-5
    assert not result.triu(1).any()
    assert not found[1].triu(1).any()


@over_kinds
def test_the_upper_triangle_of_the_scores_is_ignored(sparse, device):
    normal = normals(device, torch.bfloat16)
    scores, weight = normal(2, 4, 24, 24), normal(4, 4, 3, 3)
    spoiled = scores + torch.full_like(scores, math.nan).triu(1)
    result = multi_token_attention(spoiled, weight, sparse=sparse)
    exact = reference.multi_token_attention(scores.double(), weight, sparse=sparse)
    assert relative_error(result, exact) <= 2**-7


def test_autocast_takes_float32_parameters(device):
    normal = normals(device, torch.float32)
    scores, weight = normal(2, 4, 8, 8).bfloat16(), normal(4, 4, 3, 3).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        result = multi_token_attention(scores, weight)
    assert torch.equal(result, multi_token_attention(scores, weight.bfloat16()))
    assert torch.autograd.grad(result.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": torch.zeros(4, 8, 8)}, ValueError, "scores must have shape"),
        ({"scores": torch.zeros(1, 4, 7, 8)}, ValueError, "scores must have shape"),
        ({"groups": 3}, ValueError, "groups must divide the 4 heads, got 3"),
        ({"groups": 0}, ValueError, "groups must divide the 4 heads, got 0"),
        ({"groups": 2.0}, TypeError, "groups must be an integer"),
        ({"groups": 2}, ValueError, r"weight must have shape \[out_heads, 2, height, width\]"),
        ({"groups": 2, "weight": torch.zeros(3, 2, 3, 3)}, ValueError, "the 3 output heads"),
        ({"weight": torch.zeros(4, 4, 3, 3).half()}, TypeError, "weight must have dtype"),
        ({"bias": torch.zeros(3)}, ValueError, r"bias must have shape \[4\]"),
    ],
)
def test_refusals(changes, error, message):
    arguments = {"scores": torch.zeros(1, 4, 8, 8), "weight": torch.zeros(4, 4, 3, 3)}
    with pytest.raises(error, match=message):
        multi_token_attention(**arguments | changes)
