"""`patch(loss=True)`."""

import copy
import inspect
import pickle
import re
import types

import pytest
import torch
import torch.nn.functional as F
from nn.models import VOCABULARY, assert_same_step, batches, build, outcome, transformers
from torch import nn

import cake_jit

FUSED = "linear_cross_entropy"
HEADS = {
    "llama": ({"tie_word_embeddings": True}, FUSED),
    "phi": ({}, FUSED),  # whose head has a bias
    "gemma2": ({"final_logit_softcapping": 0.7}, f"{FUSED}, softcap=0.7"),
    "granite": ({"logits_scaling": 3.0}, f"{FUSED}, logit_scale=0.333333"),
    "falcon_h1": ({"lm_head_multiplier": 0.3}, f"{FUSED}, logit_scale=0.3"),
    "cohere": ({}, f"{FUSED}, logit_scale=0.0625"),
    "mixtral": ({"output_router_logits": True, "router_aux_loss_coef": 0.5}, FUSED),
}


def pair(family="llama", device="cpu"):
    settings, how = HEADS[family]
    eager = build(family, device, **settings)
    if eager.lm_head.bias is not None:
        nn.init.normal_(eager.lm_head.bias)
    patched = copy.deepcopy(eager)
    assert cake_jit.patch(patched, loss=True).patched[""] == how
    return eager, patched


@pytest.mark.parametrize("family", HEADS)
def test_the_loss_and_its_gradients_agree(family, device, losses):
    eager, patched = pair(family, device)
    assert_same_step(patched, eager)
    assert losses == {FUSED: 1}
    (tokens,) = batches(device)
    found, expected = (model(tokens, labels=tokens) for model in (patched, eager))
    assert (type(found), found.logits) == (type(expected), None)
    assert list(found) == [name for name in expected if name != "logits"]


def test_the_arguments_of_the_loss(device, losses):
    (eager, patched), (tokens,) = pair(device=device), batches(device)
    padded = tokens.masked_fill(tokens % 3 == 0, -100)
    cases = [
        {"labels": padded},
        {"labels": padded, "num_items_in_batch": 50},
        {"labels": padded, "num_items_in_batch": torch.tensor(50)},
        {"labels": tokens, "shift_labels": padded.flip(0)},
        {"labels": tokens, "ignore_index": int(tokens[0, 3])},
        {"labels": tokens[:, -3:], "logits_to_keep": 3},
    ]
    for case in cases:
        torch.testing.assert_close(patched(tokens, **case).loss, eager(tokens, **case).loss)
    loss, logits, *_ = patched(tokens, None, None, None, None, tokens, return_dict=False)
    torch.testing.assert_close((loss, logits), (eager(tokens, labels=tokens).loss, None))
    assert losses == {FUSED: len(cases) + 1}


def test_there_are_logits_without_labels_in_eval_mode_and_once_turned_off(losses):
    (eager, patched), (tokens,) = pair(), batches("cpu")
    expected = eager(tokens).logits
    torch.testing.assert_close(patched(tokens).logits, expected)
    torch.testing.assert_close(patched.eval()(tokens, labels=tokens).logits, expected)
    cake_jit.patch(patched.train())
    torch.testing.assert_close(patched(tokens, labels=tokens).logits, expected)
    assert not losses


def test_skip_logits_overrides_the_mode(losses):
    (eager, patched), (tokens,) = pair(), batches("cpu")
    expected = eager(tokens, labels=tokens)
    found = patched(tokens, labels=tokens, skip_logits=False)
    torch.testing.assert_close((found.loss, found.logits), (expected.loss, expected.logits))
    assert not losses
    with torch.no_grad():
        found = patched.eval()(tokens, labels=tokens, skip_logits=True)
    torch.testing.assert_close((found.loss, found.logits), (expected.loss, None))
    assert losses == {FUSED: 1}


def test_a_language_model_that_is_never_given_labels_is_not_reported_as_fused():
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = build("llama4_text").config.to_dict()
    config = transformers.Llama4Config(vision_config=vision, text_config=text)
    with torch.device("meta"):
        model = transformers.Llama4ForConditionalGeneration(config)
    report = cake_jit.patch(model, mlp=False, norm=False, rope=False, loss=True)
    assert not report.patched
    assert "the model around it keeps the labels" in report.skipped["language_model"]
    assert "without loss=True" in report.fallbacks[""]


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_a_hooked_head_is_called(family, device, losses):
    eager, patched = pair(family, device)
    for model in (eager, patched):
        model.lm_head.register_forward_hook(lambda _, x, y: 2 * y)
    assert_same_step(patched, eager)
    assert losses == {"cross_entropy": 1}


@pytest.mark.parametrize(("target", "op"), [("q_proj", FUSED), ("lm_head", "cross_entropy")])
def test_lora(target, op, losses):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    eager = peft.get_peft_model(build("granite", logits_scaling=3.0), config)
    patched = copy.deepcopy(eager)
    assert cake_jit.patch(patched, loss=True).patched["base_model.model"].startswith(op)
    assert_same_step(patched, eager)
    assert losses == {op: 1}


def test_float64_and_a_later_loss_function_run_the_models_own_code(losses):
    eager, patched = (model.double() for model in pair())
    assert_same_step(patched, eager, rtol=0, atol=0)
    for model in (eager, patched):
        model.float().loss_function = lambda logits, **_: logits.square().mean()
    assert_same_step(patched, eager)
    assert not losses


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_the_signature(clone, losses):
    eager, patched = pair()
    twin = clone(patched)
    patched.to("meta")
    assert inspect.signature(twin.forward) == inspect.signature(eager.forward)
    assert_same_step(twin, eager)
    assert losses == {FUSED: 1}


def test_compile():
    (eager, patched), graphs = pair("gemma2"), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    patched.compile(fullgraph=True, backend=backend)
    assert_same_step(patched, eager)
    assert [f"cake_jit.{FUSED}" in code for code in graphs] == [True]


def test_the_trainer_with_gradient_accumulation(tmp_path, losses):
    pytest.importorskip("accelerate")
    rows = batches("cpu", steps=3).flatten(0, 1)
    # Unequal numbers of labels, so that a mean of means would differ. No model takes `source`.
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < i % 7, -100), "source": i}
        for i, row in enumerate(rows)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )

    def run(model):
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        loss, predictions = trainer.train().training_loss, trainer.predict(data).predictions
        return torch.tensor(loss), predictions, model.state_dict()

    eager, patched = map(run, pair())
    torch.testing.assert_close(patched, eager)
    assert losses == {FUSED: 6}


def test_accelerates_mixed_precision_comes_and_goes(losses):
    accelerate = pytest.importorskip("accelerate")
    (eager, patched), (tokens,) = pair(), batches("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        expected = outcome(eager, tokens)["loss"]
    reset = accelerate.state.AcceleratorState._reset_state
    reset(True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model = accelerator.prepare(patched)
        assert inspect.signature(model.forward) == inspect.signature(eager.forward)
        torch.testing.assert_close(outcome(model, tokens)["loss"], expected, rtol=2**-8, atol=0)
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        reset(True)
    assert_same_step(model, eager)
    cake_jit.unpatch(model)
    assert_same_step(model, eager, rtol=0, atol=0)
    assert losses == {FUSED: 2}


def language_model(finish=lambda z: z, extra=lambda z: 0, loss_function=None):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = finish(self.lm_head(self.model(input_ids)[0]))
            loss = self.loss_function(logits, labels, VOCABULARY) + extra(logits)
            return {"loss": loss, "logits": logits}

    model = Model(build().config)
    model.loss_type = "ForCausalLM"
    if loss_function is not None:
        model.loss_function = loss_function
    return model


def same_token(logits, labels, vocab_size, **_):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def replaced():
    model = build()
    model.forward = types.MethodType(lambda m, **inputs: type(m).forward(m, **inputs), model)
    return model


NO_FIT = "more than scale and cap"
LOOK_ALIKES = {
    "a clamp": (lambda: language_model(lambda z: z.clamp(-1e4, 1e4)), NO_FIT),
    "another cap": (lambda: language_model(lambda z: 30 * F.softsign(z / 30)), NO_FIT),
    "fewer classes": (lambda: language_model(lambda z: z[..., :-1]), "its logits"),
    "a scaled gradient": (lambda: language_model(lambda z: (z + z.detach()) / 2), NO_FIT),
    "a z-loss": (lambda: language_model(extra=lambda z: z.logsumexp(-1).mean()), "outside of"),
    "no shift": (lambda: language_model(loss_function=same_token), "of the next token"),
    "smoothing": (lambda: language_model(loss_function=lambda logits, smooth=0: 0), "takes smooth"),
    "a replaced forward": (replaced, "already replaced"),
    "a classifier": (lambda: transformers.LlamaForSequenceClassification(build().config), "head"),
    "no language model": (lambda: build().model, "found no model"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    make, why = LOOK_ALIKES[name]
    model = make()
    before, report = (
        dict(vars(model)),
        cake_jit.patch(model, mlp=False, norm=False, rope=False, loss=True),
    )
    assert not report.patched
    assert re.search(why, report.skipped[""])
    assert vars(model) == before


def test_a_scale_and_a_cap_together(losses):
    model, (tokens,) = language_model(lambda z: 2 * (z.float() / 4).tanh()), batches("cpu")
    expected = model(tokens, tokens)["loss"]
    assert cake_jit.patch(model, loss=True).patched[""] == f"{FUSED}, logit_scale=0.5, softcap=2"
    torch.testing.assert_close(model(tokens, tokens), {"loss": expected})
    assert losses == {FUSED: 1}
