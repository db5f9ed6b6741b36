"""TRL's trainers, on the smallest models and data."""

import accelerate
import datasets
import tokenizers
import torch
import transformers
import trl
from nn.models import VOCABULARY, build
from trl.experimental import cpo as trl_cpo
from trl.experimental import orpo as trl_orpo

STEPS = 2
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
_OF_TRL = SETTINGS | {"logging_steps": 1, "bf16": False, "gradient_checkpointing": False}
_SAMPLING = {"max_completion_length": 6, "temperature": 0.8}


def forget_precision():
    """accelerate keeps the first trainer's for the whole process."""
    accelerate.state.AcceleratorState._reset_state(True)


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"<{i}>": i for i in range(VOCABULARY)}, unk_token="<0>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", eos_token="<2>", padding_side="left"
    )


def model(family="llama", **settings):
    return build(family, **{"num_hidden_layers": 2, "use_cache": False} | settings)


def _data(*columns, **others):
    """Texts of unequal lengths."""
    generator, rows = torch.Generator().manual_seed(0), 4 * STEPS

    def text(length):
        words = torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()
        return "".join(f" <{each}>" for each in words)

    texts = {
        name: [text(2 + (row + shift) % 5) for row in range(rows)]
        for shift, name in enumerate(columns)
    }
    return datasets.Dataset.from_dict(texts | {k: v * (rows // len(v)) for k, v in others.items()})


def _reward(completion_ids, **_):
    return [float(sum(each) % 7) for each in completion_ids]


def _trainer(name, folder, make_model, data, settings, home=trl, **more):
    forget_precision()
    arguments = getattr(home, f"{name}Config")(str(folder), **_OF_TRL | settings)
    return getattr(home, f"{name}Trainer")(
        model=make_model(), args=arguments, train_dataset=data, processing_class=tokenizer(), **more
    )


def _saved(folder, make_model):
    """For the trainers that load their reference from where the policy came from."""
    make_model().save_pretrained(folder / "model")
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def sft(folder, make_model=model, **settings):
    return _trainer("SFT", folder, make_model, _data("prompt", "completion"), settings)


def dpo(folder, make_model=model, peft_config=None, **settings):
    data = _data("prompt", "chosen", "rejected")
    more = {"peft_config": peft_config} if peft_config else {"ref_model": make_model()}
    return _trainer("DPO", folder, make_model, data, settings, **more)


def kto(folder, make_model=model, **settings):
    data = _data("prompt", "completion", label=[True, False])
    return _trainer("KTO", folder, make_model, data, settings, ref_model=make_model())


def _without_reference(name, home, folder, settings):
    settings = {"max_length": 32, "remove_unused_columns": False} | settings
    return _trainer(name, folder, model, _data("prompt", "chosen", "rejected"), settings, home)


def cpo(folder, **settings):
    return _without_reference("CPO", trl_cpo, folder, settings)


def orpo(folder, **settings):
    return _without_reference("ORPO", trl_orpo, folder, settings)


def _online(name, folder, make_model, settings):
    settings = _SAMPLING | {"num_generations": 2, "beta": 0.1} | settings
    make_model = _saved(folder, make_model)
    return _trainer(name, folder, make_model, _data("prompt"), settings, reward_funcs=_reward)


def grpo(folder, make_model=model, **settings):
    return _online("GRPO", folder, make_model, settings)


def rloo(folder, make_model=model, **settings):
    return _online("RLOO", folder, make_model, settings)


def distillation(folder, make_model=model, **settings):
    teacher = model("gemma2", hidden_size=64, final_logit_softcapping=3.0)
    settings = _SAMPLING | settings
    return _trainer(
        "Distillation", folder, make_model, _data("prompt"), settings, teacher_model=teacher
    )
