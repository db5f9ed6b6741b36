"""`class_weights`, in both cross-entropies. tests/split_vocabulary.py has them with a group."""

import functools

import pytest
import torch
import torch.nn.functional as F
from losses import EVERYTHING, far_from_zero, problem, results
from support import relative_error

from cake_jit import cross_entropy, linear_cross_entropy, reference
from cake_jit.families.cross_entropy import linear


def weights_for(logits, largest=1.0):
    """Every other value of a longer tensor, and zero for some classes."""
    weights = torch.rand(2 * logits.shape[-1], device=logits.device)[::2].mul_(largest)
    weights[2::7] = 0
    return weights


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("inplace", [False, True])
def test_they_are_pytorchs_weight(device, reduction, smoothing, inplace):
    keywords = {"reduction": reduction, "label_smoothing": smoothing}
    for shape in [(9, 5), (18, 431), (5, 50257)]:
        logits, target = problem(device, shape)
        weights = weights_for(logits)
        ours = results(
            cross_entropy, [logits], target, 3, class_weights=weights, inplace=inplace, **keywords
        )
        theirs = results(
            F.cross_entropy, [logits.double()], target, 3, weight=weights.double(), **keywords
        )
        assert max(map(relative_error, ours, theirs)) < 1e-5


@pytest.mark.parametrize("inplace", [False, True])
def test_with_every_other_option(device, inplace):
    logits, target = problem(device, (2, 4, 70001), torch.bfloat16, EVERYTHING["ignore_index"])
    keywords = EVERYTHING | {"class_weights": weights_for(logits, 5).bfloat16()}
    ours = results(cross_entropy, [logits], target, 1, inplace=inplace, **keywords)
    exact = results(reference.cross_entropy, [logits.double()], target, 1, **keywords)
    assert relative_error(ours[0], exact[0]) < 1e-5
    assert relative_error(ours[1], exact[1]) < 2**-8


def test_the_mean_with_z_loss_does_not_depend_on_their_scale(device):
    logits, target = problem(device, (9, 100))
    call = functools.partial(results, cross_entropy, [logits], target, 1, z_loss=0.1)
    scaled = call(class_weights=torch.full((100,), 7.0, device=device))
    torch.testing.assert_close(scaled, call())


@pytest.mark.parametrize("case", ["far from zero", "ignored", "weightless", "empty"])
@pytest.mark.parametrize("inplace", [False, True])
def test_edge_cases_are_as_in_pytorch(device, case, inplace):
    logits, target = problem(device, (0 if case == "empty" else 6, 1001))
    keywords = {}
    if case == "far from zero":
        logits, target = far_from_zero(device, 1001)
        keywords = {"label_smoothing": 0.1, "reduction": "none"}
    target = torch.full_like(target, -100) if case == "ignored" else target
    weights = weights_for(logits, 0 if case == "weightless" else 1)
    ours = results(
        cross_entropy, [logits], target, 1, class_weights=weights, inplace=inplace, **keywords
    )
    theirs = results(
        F.cross_entropy, [logits.double()], target, 1, weight=weights.double(), **keywords
    )
    torch.testing.assert_close(
        ours, [each.float() for each in theirs], rtol=1e-5, atol=1e-6, equal_nan=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("wrong", [-1, 50, 2**40])
def test_a_target_out_of_range_spoils_only_its_rows_gradient(wrong):
    logits, target = problem("cuda", (4, 50))
    target[2] = wrong
    loss, gradient = results(cross_entropy, [logits], target, 1, class_weights=weights_for(logits))
    assert loss.isnan()
    assert gradient.isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("width", [16, 64, 200], ids=["sum kept", "logits kept", "nothing kept"])
def test_linear_against_float64(device, monkeypatch, reduction, width):
    """The weights are so small that the mean divides by less than 1."""
    monkeypatch.setattr(linear, "CHUNK_BYTES", 64 * 1024)
    logits, target = problem(device, (45, 1001))
    tensors = [torch.randn(rows, width, device=device) * 0.3 for rows in (45, 1001)]
    keywords = {"reduction": reduction, "label_smoothing": 0.1, "z_loss": 0.01}
    keywords["class_weights"] = weights_for(logits, 1e-3)
    ours = results(linear_cross_entropy, tensors, target, **keywords)
    doubles = [each.double() for each in tensors]
    exact = results(reference.linear_cross_entropy, doubles, target, **keywords)
    assert max(map(relative_error, ours, exact)) < 1e-5


@pytest.mark.parametrize(("largest", "reduction"), [(1e-8, "mean"), (1e4, "mean"), (1e3, "sum")])
def test_linear_in_fp16_takes_weights_of_any_size(device, largest, reduction):
    logits, target = problem(device, (45, 301))
    tensors = [(torch.randn(rows, 16, device=device) * 0.3).half() for rows in (45, 301)]
    keywords = {"class_weights": weights_for(logits, largest), "reduction": reduction}
    ours = results(linear_cross_entropy, tensors, target, 1, **keywords)
    doubles = [each.double() for each in tensors]
    exact = results(reference.linear_cross_entropy, doubles, target, 1, **keywords)
    assert max(map(relative_error, ours, exact)) < 2**-10


def test_a_compiled_graph_has_the_same_bits(device):
    def model(hidden, weight, target):
        keywords = {"class_weights": weights, "label_smoothing": 0.1}
        each = linear_cross_entropy(hidden, weight, target, reduction="none", **keywords)
        return each + cross_entropy(hidden, target, **keywords)

    hidden, target = problem(device, (9, 64))
    tensors, weights = [hidden, torch.randn(64, 64, device=device)], weights_for(hidden)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, *(results(f, tensors, target) for f in (compiled, model))))


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        ([1.0] * 10, TypeError, "be a tensor"),
        (torch.ones(10, dtype=torch.int64), TypeError, "have dtype"),
        (torch.ones(11), ValueError, r"have shape \[10\]"),
        (torch.ones(10, device="meta"), ValueError, "be on cpu"),
        (torch.ones(10, requires_grad=True), ValueError, "not require a gradient"),
    ],
)
def test_bad_weights(weights, error, words):
    x, target = torch.zeros(10, 10), torch.zeros(10, dtype=torch.int64)
    with pytest.raises(error, match=f"class_weights must {words}"):
        cross_entropy(x, target, class_weights=weights)
    with pytest.raises(error, match=f"class_weights must {words}"):
        linear_cross_entropy(x, x, target, class_weights=weights)
