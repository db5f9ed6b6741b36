"""`moe_route` against float64, and its ties, groups and refusals."""

import pytest
import torch
from support import relative_error

from cake_jit import moe_route, reference

GROUPS = {"groups": 8, "top_groups": 3}


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("groups", [{}, GROUPS], ids=["all", "groups"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_weights_and_gradients(scoring, renormalize, groups, has_bias, device):
    torch.manual_seed(0)
    logits, grad = torch.randn(3, 11, 72).to(device), torch.randn(3, 11, 5).to(device)
    bias = torch.randn(72).to(device) / 30 if has_bias else None
    keywords = {
        "scoring": scoring,
        "renormalize": renormalize,
        "scale": 2.5,
        "bias": bias,
        **groups,
    }
    leaf, exact = logits.requires_grad_(), logits.detach().double().requires_grad_()
    weights, ids = moe_route(leaf, 5, **keywords)
    expected, expected_ids = reference.moe_route(exact, 5, **keywords)
    assert torch.equal(ids, expected_ids)
    assert weights.dtype == torch.float32
    assert relative_error(weights, expected) < 1e-6
    found = torch.autograd.grad(weights, leaf, grad)[0]
    assert relative_error(found, torch.autograd.grad(expected, exact, grad.double())[0]) < 1e-5


def ids_of(device, logits, top_k, **keywords):
    return moe_route(torch.tensor(logits, device=device), top_k, **keywords)[1].tolist()


def test_the_best_comes_first_and_a_tie_goes_to_the_lower_id(device):
    assert ids_of(device, [-0.0, 1.0, 0.0, 2.0, 1.0] + [0.0] * 60, 5) == [3, 1, 4, 0, 2]
    assert ids_of(device, [0.0] * 8, 3, groups=4, top_groups=2) == [0, 1, 2]


def test_scores_that_round_to_the_same_are_told_apart(device):
    assert ids_of(device, [-300.0, 0.0, -200.0], 3) == [1, 2, 0]
    assert ids_of(device, [30.0, 50.0, 40.0], 2, scoring="sigmoid") == [1, 2]


def test_a_group_counts_by_its_best_two(device):
    logits = [9.0, -9.0, -9.0, 1.0, 1.0, -9.0]
    assert ids_of(device, logits, 3, scoring="sigmoid", groups=2, top_groups=1) == [3, 4, 5]


def test_the_bias_moves_the_choice_and_not_the_weight(device):
    logits, bias = torch.tensor([[0.0, 1.0], [2.0, 0.0]], device=device)
    weights, ids = moe_route(logits, 1, scoring="sigmoid", renormalize=False, bias=bias)
    assert (weights.item(), ids.item()) == (0.5, 0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("groups", [{}, GROUPS], ids=["all", "groups"])
def test_any_logits_give_distinct_experts(value, groups, device):
    ids = ids_of(device, [value] * 40, 15, **groups)
    assert len(set(ids) & set(range(40))) == 15


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"top_k": 0}, ValueError, "top_k must be from 1 to 16"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": 5, "groups": 4}, ValueError, "top_k must be from 1 to 4"),
        ({"groups": 3}, ValueError, "groups must divide the 16 experts"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups must be from 1 to 2"),
        ({"scoring": "softmin"}, ValueError, "softmax"),
        ({"scale": torch.nan}, ValueError, "scale must"),
        ({"bias": torch.ones(15)}, ValueError, r"bias must have shape \[16\]"),
    ],
)
def test_a_bad_argument_is_named(keywords, error, words):
    with pytest.raises(error, match=words):
        moe_route(torch.ones(2, 16), **{"top_k": 2} | keywords)
