"""`patch(trainer)` of TRL's trainers, each beside the same one unpatched."""

import gc
import io
import weakref

import peft
import pytest
import torch
import trl
from hosts import post_training as trainers
from hosts.kernels_run import kernels_run
from hosts.post_training import STEPS

import cake_jit
from cake_jit.integrations import trainers as integration

pytestmark = pytest.mark.hosts
TIMES = ("runtime", "per_second", "step_time")
HEAD, DIVERGENCE = "linear_log_probs", "linear_divergence"


def trained(trainer):
    """All that it logged but times, and the kernels of a step."""
    with kernels_run() as counts:
        trainer.train()
    logged = {
        (index, name): value
        for index, line in enumerate(trainer.state.log_history)
        for name, value in line.items()
        if not name.endswith(TIMES)
    }
    return logged, {name: count / STEPS for name, count in counts.items()}


def step_of(trainer):
    """The loss of one batch, and the kernels that it took."""
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    with kernels_run() as counts:
        return trainer.compute_loss(trainer.model, batch), counts


def capped():
    return trainers.model("gemma2", final_logit_softcapping=3.0)


def scaled():
    return trainers.model("granite", logits_scaling=0.5)


def padded():
    return trainers.model(unpadded_vocab_size=32, vocab_size=40)


LORA = {"peft_config": peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"])}


@pytest.mark.parametrize(
    ("make", "settings", "op", "calls"),
    [
        (trainers.sft, {}, HEAD, 1),
        (trainers.sft, {"make_model": padded, "gradient_checkpointing": True}, HEAD, 1),
        (trainers.dpo, {"make_model": scaled, "use_weighting": True}, HEAD, 2),
        (trainers.dpo, LORA, HEAD, 2),
        (trainers.kto, {}, HEAD, 4),
        (trainers.grpo, {"make_model": capped, "entropy_coef": 0.1}, HEAD, 2),
        (trainers.rloo, {}, HEAD, 3),
        (trainers.distillation, {"make_model": scaled, "beta": 0.3}, DIVERGENCE, 1),
    ],
)
def test_losses_and_metrics_are_those_of_the_unpatched_trainer(make, settings, op, calls, tmp_path):
    expected, _ = trained(make(tmp_path, **settings))
    report = cake_jit.patch(trainer := make(tmp_path, **settings), loss=True, strict=True)
    logged, kernels = trained(trainer)
    assert logged == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert logged[0, "grad_norm"] > 0
    assert kernels[op] == calls
    assert kernels["gated_mlp"] >= 2 * max(calls, 2 * (op == DIVERGENCE))  # in every model
    assert report.patched["loss"].startswith(op)
    skipped = [why for why in report.skipped.values() if "Gemma2TextScaledWordEmbedding" not in why]
    assert (skipped, report.fallbacks) == ([], {})


def in_bf16():
    return trainers.model().bfloat16()


@pytest.mark.parametrize("settings", [{"bf16": True}, {"make_model": in_bf16}])
def test_a_policy_that_equals_its_reference_earns_no_reward_in_bf16(settings, tmp_path):
    cake_jit.patch(trainer := trainers.dpo(tmp_path, **settings), loss=True, strict=True)
    logged, kernels = trained(trainer)
    assert (logged[0, "rewards/chosen"], logged[0, "rewards/rejected"]) == (0, 0)
    assert kernels == {"gated_mlp": 4, "rms_norm": 10, HEAD: 2}


@pytest.mark.parametrize(
    ("make", "settings", "op"),
    [
        (trainers.grpo, {"make_model": in_bf16, "cast_lm_head_to_fp32": True}, HEAD),
        (trainers.grpo, {"bf16": True}, HEAD),
        (trainers.distillation, {"bf16": True}, DIVERGENCE),
        (trainers.distillation, {"make_model": in_bf16}, DIVERGENCE),
    ],
)
def test_mixed_precision(make, settings, op, tmp_path):
    only_the_loss = {"mlp": False, "norm": False, "rope": False, "loss": True, "strict": True}
    expected, _ = trained(make(tmp_path, max_steps=1, **settings))
    cake_jit.patch(trainer := make(tmp_path, max_steps=1, **settings), **only_the_loss)
    logged, kernels = trained(trainer)
    assert list(kernels) == [op]
    for name in ("entropy", "grad_norm"):
        assert logged[0, name] == pytest.approx(expected[0, name], rel=2**-7)


@pytest.mark.parametrize(
    ("make", "op"), [(trainers.dpo, HEAD), (trainers.distillation, DIVERGENCE)]
)
def test_only_the_patched_trainer_changes_and_only_until_it_is_unpatched(make, op, tmp_path):
    patched, other = make(tmp_path), make(tmp_path)
    files = vars(trl.trainer.utils), vars(trl.trainer.distillation_trainer)
    gc.collect()
    before = [dict(each) for each in files]
    for _ in range(2):
        cake_jit.patch(patched, loss=True)
    assert step_of(other)[1] == {}
    assert op in step_of(patched)[1]
    assert "loss" not in cake_jit.patch(patched).patched
    assert step_of(patched)[1].keys() == {"gated_mlp", "rms_norm"}
    cake_jit.patch(patched, loss=True)
    cake_jit.unpatch(patched)
    assert step_of(patched)[1] == {}
    assert "_compute_loss" not in vars(patched)
    assert list(files) == before


def test_a_patched_trainer_is_freed_and_its_model_can_be_pickled(tmp_path):
    cake_jit.patch(trainer := trainers.sft(tmp_path), loss=True)
    torch.save(trainer.model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with kernels_run() as counts:
        loaded(torch.tensor([[3, 4]]))
    assert counts == {"gated_mlp": 2, "rms_norm": 5}
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None
    assert [name for name in vars(trl.trainer.utils) if "cake_jit" in name] == []


def test_patching_only_the_model_shows_the_loss_as_a_fallback(tmp_path):
    report = cake_jit.patch(model := trainers.model(), loss=True)
    trainer = trainers.sft(tmp_path, lambda: model)
    assert step_of(trainer)[1] == {"gated_mlp": 2, "rms_norm": 5}
    assert "patch the trainer" in report.fallbacks[""]
    cake_jit.patch(trainer, loss=True, strict=True)
    assert step_of(trainer)[1] == {"gated_mlp": 2, "rms_norm": 5, HEAD: 1}


THEIR_HEAD = trl.trainer.utils._ChunkedLogProbFunction
THEIR_DIVERGENCE = trl.trainer.distillation_trainer._chunked_divergence_loss


class WithAnotherParameter(THEIR_HEAD):
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, top_k, *args):
        return THEIR_HEAD.forward(ctx, hidden, weight, bias, targets, top_k, *args)


class WithOtherOutputs(THEIR_HEAD):
    @classmethod
    def apply(cls, *args):
        log_probs, entropy, *others = THEIR_HEAD.apply(*args)
        return log_probs, None if entropy is None else entropy / 2, *others


def doubled(*args, **kwargs):
    loss, *others = THEIR_DIVERGENCE(*args, **kwargs)
    return 2 * loss, *others


doubled.__wrapped__ = THEIR_DIVERGENCE
THE_HEAD = "trl.trainer.utils._ChunkedLogProbFunction"
THE_DIVERGENCE = "trl.trainer.distillation_trainer._chunked_divergence_loss"
THE_METHOD = trl.DistillationTrainer._compute_loss


@pytest.mark.parametrize(
    ("make", "name", "other", "cause"),
    [
        (trainers.dpo, THE_HEAD, WithAnotherParameter, "takes top_k as argument 5"),
        (trainers.dpo, THE_HEAD, WithOtherOutputs, "computes something else"),
        (trainers.distillation, THE_DIVERGENCE, doubled, "computes something else"),
        (
            trainers.distillation,
            "trl.DistillationTrainer._compute_loss",
            lambda *args: THE_METHOD(*args),
            "does not call _chunked_divergence_loss itself",
        ),
        (trainers.sft, f"{integration.__name__}.is_deepspeed_zero3_enabled", lambda: True, "ZeRO"),
        (trainers.cpo, THE_HEAD, THEIR_HEAD, "has not given it a forward"),
    ],
)
def test_a_loss_that_differs_is_reported_and_left(make, name, other, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(name, other)
    trainer = make(tmp_path)
    with pytest.raises(cake_jit.CakeJitError, match=cause):
        cake_jit.patch(trainer, loss=True, strict=True)
    assert step_of(trainer)[1] == {}
    report = cake_jit.patch(trainer, loss=True)
    assert cause in report.skipped["loss"]
    assert "TRL's own loss runs" in report.fallbacks["loss"]
    assert step_of(trainer)[1].keys() == {"gated_mlp", "rms_norm"}


def test_a_call_that_the_kernels_cannot_take_runs_trls_head(tmp_path):
    trainer, tokens = trainers.sft(tmp_path), torch.tensor([[3, 4, 5]])
    support = torch.stack([tokens, tokens + 1], -1)
    keywords = {"labels": tokens, "fused_lm_head": True, "support_ids": support}
    expected = trainer.model(tokens, **keywords).log_probs
    report = cake_jit.patch(trainer, loss=True)
    torch.testing.assert_close(trainer.model(tokens, **keywords).log_probs, expected)
    assert "support_ids" in report.fallbacks["loss"]


def test_a_reference_that_has_already_run_leaves_the_trainer_alone(tmp_path):
    trainer = trainers.dpo(tmp_path, precompute_ref_log_probs=True)
    report = cake_jit.patch(trainer, loss=True)
    assert "precompute_ref_log_probs" in report.fallbacks["model"]
    assert (report.patched, step_of(trainer)[1]) == ({}, {})


def test_the_head_runs_in_a_compiled_model(tmp_path):
    cake_jit.patch(trainer := trainers.sft(tmp_path), loss=True, strict=True)
    tokens = torch.tensor([[3, 4, 5]])
    expected = trainer.model(tokens, labels=tokens, fused_lm_head=True).loss
    compiled = torch.compile(trainer.model, backend="eager")
    compiled(tokens, labels=tokens, fused_lm_head=True)
    with kernels_run() as counts:
        found = compiled(tokens, labels=tokens, fused_lm_head=True).loss
    torch.testing.assert_close(found, expected)
    assert counts[HEAD] == 1
