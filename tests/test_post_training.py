"""What `cake_jit.losses` promises besides its values, which tests/hosts compares with TRL's."""

import math
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from processes import run
from support import ROOT

from cake_jit import losses, reference
from cake_jit.tuning import ledger


def arguments(name, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    policy, ref, old = -3 * torch.rand(3, 4, 5, generator=generator).to(device)
    mask = torch.arange(5, device=device) < torch.tensor([[5], [2], [3], [4]], device=device)
    others = {
        "dpo": {"ref_log_probs": ref, "kind": "ipo", "nll_weight": 0.5},
        "kto": {"ref_log_probs": ref, "desirable": mask[:, 3], "kl": -ref.mean()},
        "grpo": {
            "advantages": old[:, 0] + 1.5,
            "ref_log_probs": ref,
            "old_log_probs": old,
            "beta": 0.1,
        },
    }
    return {"log_probs": policy.clone().requires_grad_(), "mask": mask} | others.get(name, {})


def with_gradient(loss, given):
    value = loss(**given)
    return value, *torch.autograd.grad(value, given["log_probs"])


each_loss = pytest.mark.parametrize("name", ["dpo", "kto", "orpo", "cpo", "simpo", "grpo"])


@each_loss
def test_what_is_masked_has_no_effect_and_no_gradient(name, device):
    given = arguments(name, device)
    padding = ~given["mask"]
    expected = with_gradient(getattr(losses, name), given)
    spoilt = {k: v.masked_fill(padding, math.nan) for k, v in given.items() if "log_probs" in k}
    value, gradient = with_gradient(getattr(losses, name), given | spoilt)
    torch.testing.assert_close((value, gradient), expected, rtol=0, atol=0)
    assert gradient.any()
    assert not gradient[padding].any()


@each_loss
@pytest.mark.parametrize("empty", [slice(1), slice(None)])
def test_sequences_with_no_tokens_leave_it_finite(name, empty):
    given = arguments(name)
    given["mask"][empty] = False
    assert all(each.isfinite().all() for each in with_gradient(getattr(losses, name), given))


@each_loss
def test_it_traces_whole_and_so_never_waits_for_a_value(name):
    given, loss = arguments(name), getattr(losses, name)
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**given), loss(**given))


@each_loss
def test_it_computes_in_float32(name):
    given = arguments(name)
    narrow = {k: v.bfloat16() for k, v in given.items() if "log_probs" in k}
    wide = {k: v.float() for k, v in narrow.items()}
    loss = getattr(losses, name)
    torch.testing.assert_close(loss(**given | narrow), loss(**given | wide), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dpo", "kto", "grpo"])
def test_other_models_get_no_gradient(name):
    given = arguments(name)
    others = [given[each] for each in ("ref_log_probs", "old_log_probs", "kl") if each in given]
    others = [each.requires_grad_() for each in others]
    gradients = torch.autograd.grad(getattr(losses, name)(**given), others, allow_unused=True)
    assert gradients == (None,) * len(others)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_the_reference_may_be_summed(name):
    given, loss = arguments(name), getattr(losses, name)
    sums = (given["ref_log_probs"] * given["mask"]).sum(-1)
    torch.testing.assert_close(loss(**given | {"ref_log_probs": sums}), loss(**given))


def test_orpo_is_finite_for_a_sequence_that_is_certain():
    given = arguments("orpo") | {"log_probs": torch.zeros(4, 5, requires_grad=True)}
    assert all(each.isfinite().all() for each in with_gradient(losses.orpo, given))


@pytest.mark.parametrize("count", [28, torch.tensor(28)])
def test_grpo_takes_a_count_of_tokens_and_an_advantage_for_each(count):
    given = arguments("grpo")
    of_tokens = given | {"advantages": given["advantages"][:, None].expand(4, 5)}
    expected = losses.grpo(**given, kind="dapo") * given["mask"].sum() / 28
    torch.testing.assert_close(losses.grpo(**of_tokens, num_tokens=count), expected)


def heads(device="cpu"):
    torch.manual_seed(0)
    shapes = {"student_hidden": (6, 8), "student_weight": (11, 8), "student_bias": (11,)}
    shapes |= {"teacher_hidden": (6, 16), "teacher_weight": (11, 16), "teacher_bias": (11,)}
    shaping = {"student_logit_scale": 0.5, "student_softcap": 4.0, "temperature": 2.0}
    shaping |= {"teacher_logit_scale": 0.3, "teacher_softcap": 3.0}
    return {name: torch.randn(shape, device=device) for name, shape in shapes.items()} | shaping


def test_distillation_adds_the_students_cross_entropy(device):
    given, target = heads(device), torch.tensor([1, 3, 5, 3, 0, 10], device=device)
    logits = F.linear(*(given[f"student_{each}"] for each in ("hidden", "weight", "bias")))
    hard = F.cross_entropy(4 * (logits * 0.5 / 4).tanh(), target, ignore_index=3)
    soft = reference.linear_divergence(**given)[target != 3].mean().float()
    found = losses.distillation(**given, target=target, nll_weight=0.7, ignore_index=3)
    torch.testing.assert_close(found, soft + 0.7 * hard)


@pytest.mark.parametrize("kind", ["jsd", "cosine"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_distillation_adds_both_gradients_in_each_chunk(kind, is_compiled, device, monkeypatch):
    monkeypatch.setattr("cake_jit.families.divergence.linear.CHUNK_BYTES", 2 * 11 * 8)
    given = heads(device) | {"kind": kind}
    target = torch.tensor([1, 3, 5, 3, 0, 10], dtype=torch.int32, device=device)
    student = [given[f"student_{each}"].requires_grad_() for each in ("hidden", "weight", "bias")]
    hard = F.cross_entropy(4 * (F.linear(*student) / 8).tanh(), target.long(), ignore_index=3)
    expected = reference.linear_divergence(**given)[target != 3].mean().float() + 0.7 * hard

    def loss(target):
        return losses.distillation(**given, target=target, nll_weight=0.7, ignore_index=3)

    found = (torch.compile(loss, backend="aot_eager", fullgraph=True) if is_compiled else loss)(
        target
    )
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(3 * each, student) for each in (found, expected)]
    torch.testing.assert_close(*gradients)
    all_ignored = torch.autograd.grad(loss(torch.full_like(target, 3)), student)
    assert not any(each.any() for each in all_ignored)


ROWS = torch.zeros(3, 5)


@pytest.mark.parametrize(
    ("name", "wrong", "error", "message"),
    [
        ("dpo", {"log_probs": (ROWS, None)}, TypeError, "log_probs must be a tensor, got tuple"),
        ("dpo", {"log_probs": ROWS[0]}, ValueError, r"log_probs must have shape \[batch, length\]"),
        ("cpo", {"log_probs": ROWS, "mask": ROWS == 0}, ValueError, "log_probs .* as many rej"),
        ("dpo", {"mask": torch.ones(4, 5)}, TypeError, "mask must have dtype bool"),
        ("dpo", {"mask": ROWS == 0}, ValueError, r"mask must have shape \[4, 5\]"),
        ("dpo", {"ref_log_probs": ROWS}, ValueError, r"ref_log_probs .* \[4, 5\] or \[4\]"),
        ("dpo", {"ref_log_probs": ROWS.to("meta")}, ValueError, "ref_log_probs must be on cpu"),
        ("dpo", {"kind": "sigmod"}, ValueError, "unknown kind 'sigmod'; did you mean 'sigmoid'"),
        ("dpo", {"beta": 0}, ValueError, "beta must be positive"),
        ("dpo", {"beta": "0.1"}, TypeError, "beta must be a number"),
        ("dpo", {"label_smoothing": 0.1}, ValueError, "label_smoothing must be 0 for kind='ipo'"),
        ("dpo", {"kind": "exo_pair"}, ValueError, "label_smoothing must be positive"),
        ("dpo", {"nll_weight": -1}, ValueError, "nll_weight must be finite and at least 0"),
        ("kto", {"desirable": torch.ones(4)}, TypeError, "desirable must have dtype bool"),
        ("kto", {"kl": torch.ones(4)}, ValueError, "kl must have shape"),
        ("kto", {"kl": math.nan}, ValueError, "kl must be finite"),
        ("kto", {"undesirable_weight": -1}, ValueError, "undesirable_weight must be"),
        ("orpo", {"nll_mask": ROWS == 0}, ValueError, "nll_mask must have shape"),
        ("cpo", {"kind": "aot"}, ValueError, "unknown kind 'aot'"),
        ("simpo", {"label_smoothing": 0.5}, ValueError, "label_smoothing must be less than 0.5"),
        ("simpo", {"gamma": math.inf}, ValueError, "gamma must be finite"),
        ("grpo", {"kind": ["dapo"]}, ValueError, "unknown kind"),
        ("grpo", {"importance_sampling": "word"}, ValueError, "unknown importance_sampling"),
        ("grpo", {"advantages": torch.ones(5)}, ValueError, "advantages must have shape"),
        ("grpo", {"clip": 0.2}, TypeError, "clip must be a pair"),
        ("grpo", {"clip": (0.2, 0.28)}, ValueError, "clip must be two ratios around 1"),
        ("grpo", {"ref_log_probs": None}, TypeError, "ref_log_probs must be a tensor"),
        ("grpo", {"old_log_probs": ROWS}, ValueError, "old_log_probs must have shape"),
        ("grpo", {"num_tokens": 0}, ValueError, "num_tokens must be positive"),
        ("distillation", {"target": ROWS.long()}, ValueError, r"target must have shape \[6\]"),
        ("distillation", {"kind": "kld"}, ValueError, "unknown kind 'kld'"),
        ("distillation", {"temperature": 0}, ValueError, "temperature must be"),
    ],
)
def test_bad_arguments_are_refused_by_name(name, wrong, error, message):
    given = heads() | {"target": torch.arange(6)} if name == "distillation" else arguments(name)
    with pytest.raises(error, match=message):
        getattr(losses, name)(**given | wrong)


def test_the_example_in_the_docs():
    page = (ROOT / "docs/post-training.md").read_text()
    exec(re.search(r"(?s)```python\n(import torch.*?)```", page)[1], names := {})
    assert names["hidden"].grad[:, 5:].all()
    assert not names["hidden"].grad[:, :5].any()


@pytest.mark.slow
def test_the_benchmark(tmp_path):
    script = [sys.executable, ROOT / "scripts/bench_losses.py", "--tiny", "--rounds=1"]
    run(*script, "--ledger", tmp_path / "l.jsonl", env={"OMP_NUM_THREADS": 1})
    measured = {each.operation for each in ledger.read(tmp_path / "l.jsonl")}
    assert measured == {"linear_log_probs", *(f"losses.{name}" for name in losses.__all__)}
