"""`token_log_probs`, and the kernels that `linear_log_probs` shares with it."""

import math

import pytest
import torch
from losses import problem
from support import Guarded
from token_stats import SHAPED, assert_close, results

from cake_jit import TokenStats, reference, token_log_probs
from cake_jit.families.log_probs.call import EXTRAS, checked_settings, new_results, stats_in
from cake_jit.families.log_probs.kernels import Kernels, Upstream
from cake_jit.ops import vocabulary

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def assert_exact(logits, target, **keywords):
    """Within 1e-5 of float64, or for a gradient within its rounding."""
    actual = results(token_log_probs, [logits], target, **keywords)
    exact = results(reference.token_log_probs, [logits.double()], target, **keywords)
    assert_close(actual, exact, grad_tolerance=max(torch.finfo(logits.dtype).eps / 2, 1e-5))
    return actual


@pytest.mark.parametrize("classes", [2, 7, 1025, 8200, 50257])
@pytest.mark.parametrize(("dtype", "keywords"), [(FP32, {}), (FP32, SHAPED), (BF16, {})])
def test_every_field_and_the_gradient(device, classes, dtype, keywords):
    logits, target = problem(device, (2, 5, classes), dtype, keywords.get("ignore_index", -100))
    assert_exact(logits + 1, target, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("extras", [("entropy",), EXTRAS])
@pytest.mark.parametrize("keywords", [{"ignore_index": 3}, SHAPED])
def test_every_option_on_a_gpu(dtype, extras, keywords):
    logits, target = problem("cuda", (19, 9001), dtype, ignore_index=3)
    assert_exact(logits + 1, target, extras=extras, **keywords)


def test_a_target_in_every_column_of_unaligned_rows(device):
    logits, _ = problem(device, (4201, 4201) if device.type == "cuda" else (1031, 1031), BF16)
    assert_exact(logits + 1, torch.arange(len(logits), device=device))


@pytest.mark.parametrize("weights", [(1, None), (None, 1)], ids=["log_probs", "entropy"])
def test_either_gradient_alone(device, weights):
    assert_exact(*problem(device, (9, 300)), weights=weights)


@pytest.mark.parametrize("name", EXTRAS)
def test_only_what_is_asked_for_is_given(device, name):
    logits, target = problem(device, (9, 300), BF16)
    everything = token_log_probs(logits, target, extras=EXTRAS[::-1])
    stats = token_log_probs(logits.requires_grad_(), target.int(), extras=[name])
    assert type(stats) is TokenStats
    for field, value in stats._asdict().items():
        if field in ("log_probs", name):
            torch.testing.assert_close(value, getattr(everything, field), rtol=1e-6, atol=0)
            assert value.dtype == (torch.int64 if field == "predicted" else FP32)
            assert value.requires_grad == (field in ("log_probs", "entropy"))
        else:
            assert value is None


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_log_probability_near_zero_keeps_its_precision(device, dtype):
    classes, margin = 5003, 25
    target = torch.tensor([0, 2500, classes - 1], device=device)
    logits = torch.full((3, classes), 3.0, dtype=dtype, device=device)
    logits[range(3), target] += margin
    assert_exact(logits, target)
    assert_exact(logits, target, weights=(1, None))
    expected = torch.full((3,), -(classes - 1) * math.exp(-margin), device=device)
    torch.testing.assert_close(token_log_probs(logits, target)[0], expected, rtol=1e-5, atol=0)


def test_rows_far_from_zero(device):
    logits, target = problem(device, (8, 1001))
    logits[0], logits[2, :500] = torch.finfo(FP32).min, torch.finfo(FP32).min
    logits[3:] += 30000
    target = target.where(target < 0, 1000)
    assert_exact(logits, target)
    assert_exact(logits[3:], target[3:], temperature=0.7)


@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}])
def test_masked_classes(device, keywords):
    logits, target = problem(device, (9, 5000))
    logits[:, :2100], logits[:, 4000::3] = -math.inf, -math.inf
    target = target.where(target < 0, 3000)
    extras = ("entropy", "predicted", "log_sum_sq_probs")
    gradient = assert_exact(logits, target, extras=extras, **keywords)["grad 0"]
    assert not gradient[:, :2100].any()


def test_a_masked_target_and_rows_with_no_softmax(device):
    logits, target = torch.zeros(4, 300, device=device), torch.full((4,), 7, device=device)
    logits[0, 7], logits[1], logits[2, 100], logits[3, 7] = -math.inf, -math.inf, math.nan, math.nan
    found = results(token_log_probs, [logits], target, weights=(1, None))
    assert found["log_probs"][0] == -math.inf
    assert found["entropy"][0].item() == pytest.approx(math.log(299))
    assert found["grad 0"][0, 7].item() == pytest.approx(-1)
    assert all(found[name][1:].isnan().all() for name in ("log_probs", "entropy", "grad 0"))
    assert found["predicted"][1] == 0


@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}])
def test_the_first_of_the_largest_logits_is_predicted(device, keywords):
    """The cap rounds 90 and 100 alike."""
    first = torch.tensor([0, 1, 9, 1023, 4100, 20000], device=device)
    logits = torch.full((6, 20001), 90.0, device=device)
    logits.masked_fill_(torch.arange(20001, device=device) >= first[:, None], 100)
    stats = token_log_probs(logits, first.flip(0), extras=["predicted"], **keywords)
    assert torch.equal(stats.predicted, first)


@pytest.mark.parametrize("ignored", [slice(1, None, 2), slice(None)], ids=["some", "all"])
def test_an_ignored_row_is_zero_whatever_it_holds(device, ignored):
    logits, target = problem(device, (6, 300), ignore_index=3)
    logits[ignored], target[ignored] = math.nan, 3
    weight = torch.ones(6, device=device).masked_fill(target == 3, math.nan)
    found = results(token_log_probs, [logits], target, weights=(weight, weight), ignore_index=3)
    assert (found.pop("predicted")[ignored] == 3).all()
    assert not any(each[ignored].any() or each.isnan().any() for each in found.values())


@pytest.mark.parametrize("wrong", [-1, 300, 2**32 + 5])
def test_a_target_out_of_range(device, wrong, monkeypatch):
    logits, target = problem(device, (4, 300))
    target[2] = wrong
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"target must be from 0 to 299, .* got {wrong}"):
            token_log_probs(logits, target)
        monkeypatch.setattr(vocabulary, "check_targets", lambda *_: None)  # as on a GPU
    found = results(token_log_probs, [logits], target)
    assert found["log_probs"].isnan().tolist() == [False, False, True, False]
    assert torch.equal(found["grad 0"].isnan(), (target == wrong)[:, None].expand(4, 300))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must"),
        ({"temperature": -1.0}, ValueError, "temperature must"),
        ({"temperature": math.nan}, ValueError, "temperature must"),
        ({"temperature": "1"}, TypeError, "temperature must"),
        ({"logit_scale": 0}, ValueError, "logit_scale must"),
        ({"softcap": 0}, ValueError, "softcap must"),
        ({"extras": "entropy"}, TypeError, "extras must"),
        ({"extras": ["entropies"]}, ValueError, "extras.*entropies.*log_sum_sq_probs"),
        ({"ignore_index": None}, TypeError, "ignore_index must"),
        ({"group": "world"}, TypeError, "group must"),
        ({"vocab_start": 5}, ValueError, "vocab_start needs group"),
    ],
)
def test_a_bad_keyword_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        token_log_probs(*problem("cpu", (2, 5)), **keywords)


@pytest.mark.parametrize("parts", [1, 3, 5, 37, 501])
def test_any_number_of_parts_is_merged(device, parts):
    """An ignored row's partials stay NaN, and the merged one is finished like any other."""
    logits, target = problem(device, (19, 1503))
    logits += 1
    settings = checked_settings(EXTRAS, 0.7, 1.0, None, -100, None, None, 1503)
    kernels, first = Kernels(settings, target), 0
    partials = kernels.new_partials(parts).fill_(math.nan)
    for piece, partial in zip(logits.tensor_split(parts, 1), partials, strict=True):
        kernels.stats(piece, partial, first)
        first += piece.shape[1]
    merged = Guarded([kernels.new_partials(1)])
    kernels.merge(partials, 1503, merged.out[0][0])
    merged.assert_nothing_else_written()
    assert not merged.out[0].isnan().any()

    exact = reference.token_log_probs(logits, target, extras=EXTRAS, temperature=0.7)
    for given in (partials, merged.out[0]):
        kernels.finish(given, 1503, found := new_results(target, settings))
        assert_close(stats_in(found, settings)._asdict(), exact._asdict())


def test_the_gradient_may_replace_the_logits(device):
    logits, target = problem(device, (9, 5003), BF16)
    settings = checked_settings((), 1.0, 1.0, None, -100, None, None, 5003)
    kernels, found = Kernels(settings, target), new_results(target, settings)
    kernels.stats(logits, (partials := kernels.new_partials(1))[0])
    kernels.finish(partials, 5003, found)
    upstream = Upstream.of(*torch.randn(2, 9, device=device))
    kernels.grad(logits, found[0], upstream, apart := torch.empty_like(logits))
    kernels.grad(logits, found[0], upstream, logits)
    assert torch.equal(logits, apart)


@pytest.mark.gpu
def test_more_than_two_billion_logits():
    logits = torch.zeros(16400, 131072, dtype=BF16, device="cuda")
    target = torch.full((16400,), 5, device="cuda")
    logits[-1].normal_(1)
    found = results(token_log_probs, [logits], target)
    exact = reference.token_log_probs(logits[-1], target[-1])
    assert found["log_probs"][-1].item() == pytest.approx(exact.log_probs.item(), rel=1e-5)
    assert found["grad 0"][-1, 5].item() == pytest.approx(2, rel=2**-7)
