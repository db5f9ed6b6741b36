"""`linear_cross_entropy`."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from losses import OPTIONS, problem, results
from support import relative_error

from cake_jit import linear_cross_entropy, reference
from cake_jit.families.cross_entropy import linear


@pytest.mark.parametrize("keywords", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [16, 64, 200], ids=["sum kept", "logits kept", "nothing kept"])
def test_linear_against_float64(device, monkeypatch, keywords, dtype, width):
    monkeypatch.setattr(linear, "CHUNK_BYTES", 16 * 1024)
    target = problem(device, (3, 15, 1001), ignore_index=keywords.get("ignore_index", -100))[1]
    tensors = [
        (torch.randn(s, device=device) * 3.2 / width**0.5).to(dtype)
        for s in [(3, 15, width), (1001, width), (1001,)]
    ]

    def through(function, dtype=None):
        cast = [t.to(dtype or t.dtype) for t in tensors]
        return results(
            lambda h, w, b, t, **k: function(h, w, t, bias=b, **k), cast, target, **keywords
        )

    def eager(hidden, weight, target, bias, **keywords):
        return reference.cross_entropy(F.linear(hidden, weight, bias), target, **keywords)

    exact = through(reference.linear_cross_entropy, torch.float64)
    ours, theirs = (
        list(map(relative_error, through(f), exact)) for f in (linear_cross_entropy, eager)
    )
    assert max(ours) < 1e-5 if dtype == torch.float32 else max(ours) < 1.25 * max(theirs)


@pytest.mark.parametrize("keywords", OPTIONS, ids=str)
@pytest.mark.parametrize("tokens", [1, 15, 16, 127, 128])
def test_slices_of_classes_round_the_weights_gradient_as_the_whole_sum(device, keywords, tokens):
    """The op makes the whole sum when it is given three `needs`, as by older exported programs."""
    target = problem(device, (tokens, 1001), ignore_index=keywords.get("ignore_index", -100))[1]
    tensors = [(torch.randn(n, 64, device=device) * 0.4).bfloat16() for n in (tokens, 1001)]
    sliced = results(linear_cross_entropy, tensors, target, **keywords)
    with mock.patch.object(linear, "sums_for", lambda needs, _: list(needs)):
        whole = results(linear_cross_entropy, tensors, target, **keywords)
    assert all(map(torch.equal, sliced[:2], whole))
    assert relative_error(sliced[2], whole[2].double()) < 2**-11


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_small_batch_allows_a_second_backward(device, tokens):
    target = problem(device, (tokens, 300))[1]
    leaves = [torch.randn(n, 64, device=device).bfloat16().requires_grad_() for n in (tokens, 300)]
    loss = linear_cross_entropy(*leaves, target)
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_ignored_tokens_stop_an_infinite_upstream_gradient(device, reduction):
    tensors = [torch.randn(n, 16, device=device) for n in (20, 50)]
    target = problem(device, (20, 50))[1]
    if reduction == "sum":
        target.fill_(-100)
    upstream = 1 / (target != -100 if reduction == "none" else torch.zeros((), device=device))

    def eager(hidden, weight, target, reduction):
        return F.cross_entropy(F.linear(hidden, weight), target, reduction=reduction)

    ours, theirs = (
        results(f, tensors, target, upstream, reduction=reduction)
        for f in (linear_cross_entropy, eager)
    )
    torch.testing.assert_close(ours, theirs)


def test_a_large_logit_scale_stays_in_the_range_of_fp16(device):
    tensors = [F.normalize(torch.randn(n, 16, device=device)).half() for n in (20, 50)]
    target = problem(device, (20, 50))[1]
    gradients = results(linear_cross_entropy, tensors, target, 1, logit_scale=512.0)[1:]
    assert all(each.isfinite().all() and each.any() for each in gradients)


@pytest.mark.parametrize("traced", [(True, True), (True, False), (False, False)])
def test_an_export_serves_other_frozen_tensors(traced):
    class Loss(torch.nn.Module):
        def forward(self, hidden, weight, target):
            return linear_cross_entropy(hidden, weight, target)

    target, tensors = problem("cpu", (8, 8))[1], [torch.randn(8, 4) for _ in range(2)]
    examples = [each.clone().requires_grad_(n) for each, n in zip(tensors, traced, strict=True)]
    exported = torch.export.export(Loss(), (*examples, target)).module()
    ours, eager = (
        results(lambda w, t, f=f: f(tensors[0], w, t), tensors[1:], target, 1)
        for f in (exported, linear_cross_entropy)
    )
    torch.testing.assert_close(ours, eager)


def test_linear_with_tied_frozen_and_no_tokens(device):
    target = problem(device, (20, 50))[1]
    table = torch.randn(50, 16, device=device)

    def tied(function):
        return lambda table, target: function(table[target.clamp(min=0)], table, target)

    exact = results(tied(reference.linear_cross_entropy), [table.double()], target)
    assert (
        max(map(relative_error, results(tied(linear_cross_entropy), [table], target), exact)) < 1e-5
    )

    hidden, kept = torch.randn(20, 16, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        loss = linear_cross_entropy(hidden, table, target)
    assert table.shape not in kept
    first, second = (torch.autograd.grad(loss, hidden, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)

    for some in (target[:0], torch.full_like(target, -100)):
        loss, *gradients = results(linear_cross_entropy, [hidden[: len(some)], table], some, 1)
        assert loss.isnan() and not any(each.any() for each in gradients)


def test_the_weights_gradient_accumulates_in_fp32(device, monkeypatch):
    target = problem(device, (600, 16))[1]
    tensors = [torch.randn(s, device=device).bfloat16() for s in [(600, 8), (16, 8)]]
    whole = results(linear_cross_entropy, tensors, target)[2]
    monkeypatch.setattr(linear, "CHUNK_BYTES", 64)
    assert (
        relative_error(results(linear_cross_entropy, tensors, target)[2], whole.double()) < 2**-10
    )
