"""`linear_log_probs`, and both functions with the vocabulary split over a group."""

import functools
import math
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from losses import problem
from processes import run
from support import ROOT
from token_stats import SHAPED, assert_close, results

from cake_jit import linear_log_probs, reference, token_log_probs
from cake_jit.families.head_gemm.head import Head
from cake_jit.families.log_probs import slices

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """`head`'s classes then take several slices."""
    monkeypatch.setattr(slices, "SLICE_BYTES", 20000)


def head(device, dtype=FP32, ignore_index=-100, classes=1003):
    """Hidden states, a weight and a bias of so few bits that BF16 holds the logits exactly."""
    _, target = problem(device, (3, 7, classes), ignore_index=ignore_index)
    hidden = torch.randint(-2, 3, (3, 7, 16), device=device) / 2
    weight = torch.randint(-4, 5, (classes, 16), device=device) / 4
    bias = torch.randint(9, (classes,), device=device) / 8
    return [each.to(dtype) for each in (hidden, weight, bias)], target


def ours(hidden, weight, bias, target, **keywords):
    return linear_log_probs(hidden, weight, target, bias=bias, **keywords)


def exact_results(tensors, target, **keywords):
    def exact(hidden, weight, bias, target, **keywords):
        return reference.linear_log_probs(hidden, weight, target, bias=bias, **keywords)

    return results(exact, [each.double() for each in tensors], target, **keywords)


@pytest.mark.parametrize(("dtype", "keywords"), [(FP32, {}), (FP32, SHAPED), (BF16, {})])
def test_every_field_and_gradient_over_several_chunks(device, dtype, keywords):
    tensors, target = head(device, dtype, keywords.get("ignore_index", -100))
    found = results(ours, tensors, target, **keywords)
    tolerance = max(torch.finfo(dtype).eps / 2, 1e-5)
    assert_close(found, exact_results(tensors, target, **keywords), grad_tolerance=tolerance)


@pytest.mark.parametrize(
    ("tokens", "trained", "recompute", "gemms"),
    [(32, True, False, 1), (33, True, False, 2), (32, False, False, 2), (32, True, True, 2)],
)
def test_logits_are_kept_within_the_size_of_an_fp32_weight(
    device, tokens, trained, recompute, gemms
):
    hidden, target = problem(device, (tokens, 16), BF16)
    weight = torch.randn(1003, 16, device=device, dtype=BF16, requires_grad=trained)
    leaves = [hidden.requires_grad_(), weight][: 1 + trained]
    with mock.patch.object(Head, "logits", autospec=True, side_effect=Head.logits) as made:
        loss = linear_log_probs(hidden, weight, target, recompute=recompute).log_probs.sum()
        found = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert sum(call.args[2].shape[1] for call in made.call_args_list) == gemms * len(weight)
    remade = linear_log_probs(hidden, weight, target, recompute=True).log_probs.sum()
    for each in (loss, remade):
        assert all(map(torch.equal, found, torch.autograd.grad(each, leaves)))


def test_logits_are_rounded_as_by_a_linear_layer(device):
    hidden, target = problem(device, (9, 16), BF16)
    weight = torch.randn(200, 16, device=device, dtype=BF16)
    expected = token_log_probs(F.linear(hidden, weight), target).log_probs
    assert torch.equal(linear_log_probs(hidden, weight, target).log_probs, expected)


def test_an_fp32_head_over_bf16_hidden_states(device):
    (hidden, weight, bias), target = head(device)
    tensors = [hidden.to(BF16), weight + torch.randn_like(weight) / 100, bias]
    found, exact = results(ours, tensors, target), exact_results(tensors, target)
    assert [found[f"grad {i}"].dtype for i in range(3)] == [BF16, FP32, FP32]
    assert_close({"grad": found.pop("grad 0")}, {"grad": exact.pop("grad 0")}, grad_tolerance=2**-8)
    assert_close(found, exact)


@pytest.mark.parametrize(
    ("dtypes", "name"), [((FP32, BF16, BF16), "weight"), ((BF16, FP32, BF16), "bias")]
)
def test_other_mixed_dtypes_are_refused(dtypes, name):
    tensors, target = head("cpu")
    with pytest.raises(TypeError, match=f"{name} must have dtype"):
        ours(*map(torch.Tensor.to, tensors, dtypes), target)


@pytest.mark.parametrize("weight", [2e-5, 1e5])
def test_fp16_gradients_neither_underflow_nor_overflow_on_the_way(device, weight):
    """FP16 cannot hold the logits' gradient at either, though it holds the weight's."""
    (hidden, matrix, _), target = head(device, FP16)
    spread = 512 if weight < 1 else 1 / 64
    hidden, matrix = hidden * spread, matrix / spread
    keywords = {"extras": ["entropy"], "weights": (weight, weight)}
    found = results(functools.partial(linear_log_probs, hidden), [matrix], target, **keywords)
    exact = functools.partial(reference.linear_log_probs, hidden)
    assert_close(found, results(exact, [matrix.double()], target, **keywords), 1e-5, 2**-10)


def test_autocast_casts_as_for_a_linear_layer(device):
    tensors, target = head(device)
    expected = results(ours, [each.to(BF16) for each in tensors], target)
    with torch.autocast(device.type, BF16):
        found = results(ours, tensors, target)
    assert found["grad 1"].dtype == FP32
    assert all(
        torch.equal(found[name], each.to(found[name].dtype)) for name, each in expected.items()
    )


@pytest.mark.parametrize("trained", range(3))
def test_a_frozen_tensor_changes_no_other_gradient(device, trained):
    tensors, target = head(device)
    expected = results(ours, tensors, target)[f"grad {trained}"]

    def of_one(leaf, target, **keywords):
        return ours(*tensors[:trained], leaf, *tensors[trained + 1 :], target, **keywords)

    assert torch.equal(results(of_one, [tensors[trained]], target)["grad 0"], expected)


@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_an_ignored_row_reaches_no_gradient(device, dtype):
    tensors, target = head(device, dtype)
    expected = results(ours, tensors, target, extras=["entropy"])
    tensors[0][target < 0] = math.nan
    weights = (torch.where(target < 0, math.inf, 1),) * 2
    found = results(ours, tensors, target, extras=["entropy"], weights=weights)
    assert all(torch.equal(found[name], each) for name, each in expected.items())

    found = results(ours, tensors, target.fill_(-100), extras=["entropy"])
    assert not any(each.any() for each in found.values())


def test_a_bias_masks_classes(device):
    tensors, target = head(device)
    tensors[2][:600], target = -math.inf, target.where(target < 0, 700)
    extras = ("entropy", "predicted")
    found = results(ours, tensors, target, extras)
    assert_close(found, exact_results(tensors, target, extras=extras))


@pytest.mark.gpu
def test_the_logits_never_exist_at_once(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 2**24)
    hidden, target = problem("cuda", (4096, 64), BF16)
    weight = torch.randn(65536, 64, device="cuda", dtype=BF16)
    results(linear_log_probs, [hidden, weight], target)  # cuBLAS takes its workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(linear_log_probs, [hidden, weight], target)
    assert torch.cuda.max_memory_allocated() - before < len(hidden) * len(weight) * 2 / 4


@pytest.mark.gpu
def test_on_hopper_a_pass_with_no_gradient_stores_no_logits():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    hidden = torch.randn(8192, 4096, device="cuda", dtype=BF16)
    weight = torch.randn(128256, 4096, device="cuda", dtype=BF16).div_(64)
    target = torch.randint(len(weight), (8192,), device="cuda")
    target[1::4] = -100
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = linear_log_probs(hidden, weight, target, extras=["entropy"])
    assert torch.cuda.max_memory_allocated() - before < 100 * 2**20
    expected = token_log_probs(F.linear(hidden[::33], weight), target[::33], extras=["entropy"])
    # Another order of a sum may round a logit, of up to 4 here, the other way.
    torch.testing.assert_close(found.log_probs[::33], expected.log_probs, rtol=0, atol=2**-5)
    torch.testing.assert_close(found.entropy[::33], expected.entropy, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_two_and_four_ranks_on_the_cpu():
    tensors, target = head("cpu")
    results(ours, tensors, target, **SHAPED | {"ignore_index": -100})  # so that no rank compiles
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    script, env = ROOT / "tests/split_log_probs.py", {"GLOO_SOCKET_IFNAME": "lo"}
    result = run(sys.executable, *launch, "--nproc-per-node=4", script, env=env)
    assert result.stdout.count("agrees") == 4


@pytest.mark.gpu
def test_one_rank_under_nccl(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (tensors, target), group = head("cuda"), torch.distributed.group.WORLD
        assert_close(results(ours, tensors, target, group=group), exact_results(tensors, target))
        misplaced = ours(*tensors, target, group=group, vocab_start=1).log_probs
        assert torch.equal(misplaced.isnan(), target >= 0)
    finally:
        torch.distributed.destroy_process_group()
