"""transformers' `Trainer`, alone and with PEFT."""

import peft
import pytest
import transformers
from hosts.kernels_run import ALL_FUSED, kernels_run
from hosts.post_training import SETTINGS, STEPS, forget_precision
from nn.models import batches, build

import cake_jit

pytestmark = pytest.mark.hosts
DATA = [{"input_ids": row, "labels": row} for row in batches("cpu", STEPS).flatten(0, 1).tolist()]


def llama():
    return build(num_hidden_layers=2, use_cache=False)


def compare(make_model, make_trainer, tolerance=1e-5):
    """Trains an unpatched and a patched model. Returns the report, and the kernels of a step."""
    expected = make_trainer(make_model(lambda model: None)).train().training_loss
    reports = []
    trainer = make_trainer(make_model(lambda m: reports.append(cake_jit.patch(m, loss=True))))
    with kernels_run() as counts:
        assert trainer.train().training_loss == pytest.approx(expected, rel=tolerance)
    return reports[-1], {name: count / STEPS for name, count in counts.items()}


def plain(patch):
    patch(model := llama())
    return model


def trainer_of(folder, **settings):
    arguments = transformers.TrainingArguments(folder, **SETTINGS, **settings)
    return lambda model: transformers.Trainer(model, arguments, train_dataset=DATA)


@pytest.mark.parametrize(
    ("settings", "tolerance", "recomputed"),
    [
        ({}, 1e-5, {}),
        ({"bf16": True}, 2**-8, {}),
        ({"gradient_checkpointing": True}, 1e-5, {"gated_mlp": 4, "rms_norm": 9}),
    ],
)
def test_the_trainer(settings, tolerance, recomputed, tmp_path):
    report, kernels = compare(plain, trainer_of(tmp_path, **settings), tolerance)
    assert (kernels, report.fallbacks) == (ALL_FUSED | recomputed, {})


@pytest.mark.parametrize("patch_first", [True, False])
def test_peft(patch_first, tmp_path):
    def adapted(patch):
        model = plain(patch) if patch_first else llama()
        targets = ["q_proj", "model.layers.0.mlp.up_proj"]
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        if not patch_first:
            patch(model)
        return model

    report, kernels = compare(adapted, trainer_of(tmp_path))
    assert kernels == ALL_FUSED | {"gated_mlp": 1, "gated_act": 1}
    if patch_first:
        assert list(report.fallbacks) == ["model.layers.0.mlp"]
        assert "its up_proj is a peft." in report.fallbacks["model.layers.0.mlp"]
    else:
        assert report.patched["base_model.model.model.layers.0.mlp"].startswith("gated_act")
        assert report.fallbacks == {}


def test_patching_the_trainer_patches_its_model(tmp_path):
    make_trainer = trainer_of(tmp_path)
    expected = make_trainer(llama()).train().training_loss
    report = cake_jit.patch(trainer := make_trainer(llama()), loss=True, strict=True)
    with kernels_run() as counts:
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert counts == {name: count * STEPS for name, count in ALL_FUSED.items()}
    assert report.patched["model"] == "linear_cross_entropy"
    cake_jit.unpatch(trainer)
    with kernels_run() as counts:
        trainer.train()
    assert counts == {}


def test_a_trainer_that_builds_its_model_again_is_reported(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
    trainer = transformers.Trainer(args=arguments, model_init=lambda: llama(), train_dataset=DATA)
    report = cake_jit.patch(trainer)
    assert report.patched == {}
    assert "model_init" in report.fallbacks["model"]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"loss": "yes"}, TypeError, "loss must be True or False"),
        ({"precision": "fp3"}, ValueError, "precision"),
        ({"reproducible": True}, ValueError, "reproducible=True cannot be used with a trainer"),
    ],
)
def test_bad_keywords_are_refused_for_a_trainer(keywords, error, message, tmp_path):
    with pytest.raises(error, match=message):
        cake_jit.patch(trainer_of(tmp_path)(llama()), **keywords)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    forget_precision()
    yield
    forget_precision()
