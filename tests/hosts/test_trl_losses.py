"""`cake_jit.losses` beside the losses of TRL's own trainers, in value and gradient."""

import pytest
import torch
from hosts import post_training as trainers

import cake_jit
from cake_jit import losses

pytestmark = [pytest.mark.hosts, pytest.mark.filterwarnings("ignore:.*experimental")]


def prepared(make, folder, **settings):
    """A trainer whose policy has left its reference, and a batch."""
    trainer = make(folder, **settings)
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.add_(0.03 * torch.randn_like(weight))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))


def log_probs_of(model, tokens, attention_mask, **keywords):
    hidden = model.model(tokens, attention_mask).last_hidden_state[:, :-1]
    return cake_jit.linear_log_probs(hidden, model.lm_head.weight, tokens[:, 1:], **keywords)[0]


def assert_same(ours, theirs, model):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    weights = model.lm_head.weight, model.model.embed_tokens.weight
    found, expected = (torch.autograd.grad(each, weights) for each in (ours, theirs))
    for each, wanted in zip(found, expected, strict=True):
        assert (each - wanted).norm() < 1e-4 * wanted.norm()


@pytest.fixture(scope="module")
def dpo(tmp_path_factory):
    return prepared(trainers.dpo, tmp_path_factory.mktemp("dpo"), beta=0.4)


SMOOTHED = ["aot", "aot_unpaired", "robust", "exo_pair"]
PLAIN = ["sigmoid", "sigmoid_norm", "hinge", "ipo", "sppo_hard", "nca_pair", "bco_pair"]
PLAIN += ["apo_zero", "apo_down", "discopop"]


def test_every_kind_of_dpo_is_compared():
    assert sorted(PLAIN + SMOOTHED) == sorted(losses.preferences._PAIR_LOSSES)


@pytest.mark.parametrize(
    ("kind", "nll_weight"), [*((each, 0) for each in PLAIN + SMOOTHED), ("sigmoid", 0.7)]
)
def test_dpo(dpo, kind, nll_weight):
    trainer, batch = dpo
    trainer.loss_types, trainer.loss_weights = [kind, "sft"], [1, nll_weight]
    trainer.label_smoothing = smoothing = 0.2 if kind in SMOOTHED else 0.0
    policy, ref = (
        log_probs_of(each, batch["input_ids"], batch["attention_mask"])
        for each in (trainer.model, trainer.ref_model)
    )
    settings = {"kind": kind, "beta": 0.4, "label_smoothing": smoothing, "nll_weight": nll_weight}
    ours = losses.dpo(policy, ref, batch["completion_mask"][:, 1:], **settings)
    assert_same(ours, trainer.compute_loss(trainer.model, batch), trainer.model)


@pytest.mark.parametrize("kind", ["kto", "apo_zero_unpaired"])
def test_kto(kind, tmp_path):
    settings = {"beta": 0.4, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    trainer, batch = prepared(trainers.kto, tmp_path, loss_type=kind, **settings)

    def both(prefix):
        inputs = batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"]
        policy, ref = (log_probs_of(each, *inputs) for each in (trainer.model, trainer.ref_model))
        return policy, ref, batch[f"{prefix}completion_mask"][:, 1:]

    def estimate():
        policy, ref, mask = both("KL_")
        return ((policy - ref) * mask).sum(-1).mean()

    for _ in range(2):  # the estimate is negative one way round, and positive the other
        kl = estimate() if kind == "kto" else 0
        ours = losses.kto(*both(""), torch.as_tensor(batch["label"]), kl=kl, **settings)
        assert_same(ours, trainer.compute_loss(trainer.model, batch), trainer.model)
        for weights in zip(trainer.model.parameters(), trainer.ref_model.parameters(), strict=True):
            weights[0].data, weights[1].data = weights[1].data, weights[0].data


def without_reference(name, folder, **settings):
    """TRL's loss, the model, its log-probabilities, and the masks of completions and all tokens."""
    trainer, batch = prepared(getattr(trainers, name), folder, **settings)
    joined = trainer.concatenated_inputs(batch)
    tokens, attention, labels = (
        joined[f"concatenated_{each}"] for each in ("input_ids", "attention_mask", "labels")
    )
    model = trainer.model
    log_probs = log_probs_of(model, tokens, attention)
    theirs = trainer.compute_loss(model, batch)
    return theirs, model, log_probs, labels[:, 1:] != -100, attention[:, 1:]


def test_orpo(tmp_path):
    theirs, model, log_probs, mask, every = without_reference("orpo", tmp_path, beta=0.4)
    assert_same(losses.orpo(log_probs, mask, beta=0.4, nll_mask=every), theirs, model)


@pytest.mark.parametrize(("kind", "smoothing"), [("sigmoid", 0.2), ("hinge", 0.0), ("ipo", 0.0)])
def test_cpo(kind, smoothing, tmp_path):
    settings = {"beta": 0.4, "label_smoothing": smoothing}
    theirs, model, log_probs, mask, _ = without_reference(
        "cpo", tmp_path, loss_type=kind, cpo_alpha=0.7, **settings
    )
    assert_same(losses.cpo(log_probs, mask, kind=kind, nll_weight=0.7, **settings), theirs, model)


def test_simpo(tmp_path):
    settings = {"beta": 2.5, "label_smoothing": 0.1}
    theirs, model, log_probs, mask, _ = without_reference(
        "cpo", tmp_path, loss_type="simpo", simpo_gamma=0.8, cpo_alpha=0.3, **settings
    )
    assert_same(losses.simpo(log_probs, mask, gamma=0.8, nll_weight=0.3, **settings), theirs, model)


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    trainer, batch = prepared(trainers.grpo, tmp_path_factory.mktemp("grpo"))
    batch["completion_mask"][0, 2:] = 0
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    return trainer, batch


@pytest.mark.parametrize("importance_sampling", ["token", "sequence"])
@pytest.mark.parametrize("is_on_policy", [True, False])
@pytest.mark.parametrize("kind", ["grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo"])
def test_grpo(grpo, kind, is_on_policy, importance_sampling):
    trainer, batch = grpo
    trainer.loss_type, trainer.importance_sampling_level = kind, importance_sampling
    trainer.epsilon_low, trainer.epsilon_high = 0.05, 1.1 if kind == "cispo" else 0.1
    tokens, attention = (
        torch.cat([batch[f"prompt_{each}"], batch[f"completion_{each}"]], 1)
        for each in ("ids", "mask")
    )
    mask, ref = batch["completion_mask"], batch["ref_per_token_logps"]
    log_probs = log_probs_of(trainer.model, tokens, attention, temperature=trainer.temperature)
    log_probs = log_probs[:, -mask.shape[1] :]
    old = None if is_on_policy else log_probs.detach() + torch.tensor([[0.3], [0], [-0.3], [0.2]])
    old = old if is_on_policy else old + 0.2 * torch.arange(mask.shape[1]).sin()
    ours = losses.grpo(
        log_probs,
        batch["advantages"],
        mask,
        old_log_probs=old,
        ref_log_probs=ref,
        kind=kind,
        importance_sampling=importance_sampling,
        clip=(0.95, 1.1),
        beta=trainer.beta,
    )
    theirs = trainer.compute_loss(trainer.model, batch | {"old_per_token_logps": old})
    assert_same(ours, theirs, trainer.model)


@pytest.mark.parametrize(("kind", "beta"), [("kl", 0.0), ("jsd", 0.3), ("reverse_kl", 1.0)])
def test_distillation(kind, beta, tmp_path):
    trainer, batch = prepared(trainers.distillation, tmp_path, beta=beta)
    batch["completion_mask"][0, 2:] = 0
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    tokens, attention = (
        torch.cat([batch[f"prompt_{each}"], batch[f"completion_{each}"]], 1)
        for each in ("ids", "mask")
    )
    target = batch["completion_ids"].masked_fill(batch["completion_mask"] == 0, -100)
    heads = []
    for model in (trainer.model, *trainer.teacher_models.values()):
        hidden = model.model(tokens, attention).last_hidden_state
        heads += hidden[:, -target.shape[1] - 1 : -1], model.lm_head.weight
    settings = {"kind": kind, "beta": 0.3, "temperature": trainer.temperature}
    ours = losses.distillation(*heads, target, teacher_softcap=3.0, **settings)
    assert_same(ours, trainer.compute_loss(trainer.model, batch), trainer.model)
