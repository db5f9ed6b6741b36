"""transformers' `Trainer`, alone and with PEFT, and TRL's."""

import accelerate
import datasets
import peft
import pytest
import tokenizers
import transformers
import trl
from hosts.kernels_run import ALL_FUSED, kernels_run
from nn.models import VOCABULARY, batches, build

import cake_jit

pytestmark = pytest.mark.hosts
STEPS = 2
DATA = [{"input_ids": row, "labels": row} for row in batches("cpu", STEPS).flatten(0, 1).tolist()]
SETTINGS = {
    "per_device_train_batch_size": 4,
    "max_steps": STEPS,
    "optim": "sgd",
    "learning_rate": 0.3,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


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


def test_trl_runs_the_layers_and_its_own_loss_shows_as_a_fallback(tmp_path):
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )

    def sft(model):
        arguments = trl.SFTConfig(tmp_path, **SETTINGS, bf16=True, gradient_checkpointing=False)
        data = datasets.Dataset.from_list(DATA)
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)

    report, kernels = compare(plain, sft, 2**-8)
    assert kernels == {"gated_mlp": 2, "rms_norm": 5}
    assert list(report.fallbacks) == [""]
    assert "TRL" in report.fallbacks[""]


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """accelerate keeps the first trainer's precision for the whole process."""
    yield
    accelerate.state.AcceleratorState._reset_state(True)
