"""`patch` of `nn.Embedding` and `nn.GroupNorm`, which run our kernels only where those are faster.

Those are large calls on a GPU, so the fixture `at_every_call` has them take all others too.
"""

import copy
import pickle

import pytest
import torch
import transformers
from nn.models import assert_same_step, attributes, batches, build, outcome
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import cake_jit
from cake_jit.nn import embedding, group_norm

ONLY_EMBEDDINGS = {"mlp": False, "norm": False, "rope": False, "embedding": True}
LOOKUP = {"embedding.fwd": 1, "embedding.bwd": 1}
NORM = {"group_norm.fwd": 1, "group_norm.bwd": 1}


@pytest.fixture
def at_every_call(monkeypatch):
    for each in (embedding, group_norm):
        monkeypatch.setattr(each, "FASTER_ON", ("cpu", "cuda"))
    monkeypatch.setattr(embedding, "FEW_IDS", 0)
    monkeypatch.setattr(group_norm, "FEW_VALUES", 0)


def with_patched_copy(eager, **keywords):
    patched = copy.deepcopy(eager)
    return eager, patched, cake_jit.patch(patched, **keywords)


def small_model(device="cpu"):
    """Takes `[batch, 8, length]` ids."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 16, padding_idx=3), nn.GroupNorm(2, 8, eps=0.1))
    for each in model[1].parameters():
        nn.init.normal_(each)
    return model.to(device)


def step(model, batch=2):
    weights = list(model.parameters())
    result = model(torch.arange(batch * 40, device=weights[0].device).view(batch, 8, 5) % 32)
    return result, torch.autograd.grad(result, weights, result.detach().sin())


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "tables"),
    [("llama", {"tie_word_embeddings": True, "pad_token_id": 5}, 1), ("gpt2", {}, 2)],
)
def test_a_language_model_trains_as_before(
    family, settings, tables, device, at_every_call, launches
):
    eager, patched, report = with_patched_copy(build(family, device, **settings), **ONLY_EMBEDDINGS)
    assert len(report.patched) == tables
    assert patched.lm_head.weight is patched.get_input_embeddings().weight
    assert_same_step(patched, eager)
    assert launches == dict.fromkeys(LOOKUP, tables) and not report.fallbacks


def test_a_resized_vocabulary_is_followed(at_every_call, launches):
    eager, patched, _ = with_patched_copy(build(), **ONLY_EMBEDDINGS)
    for model in (eager, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(40, mean_resizing=False)
    assert_same_step(patched, eager)
    assert launches == LOOKUP


def test_a_speech_model_trains_as_before(device, at_every_call, launches):
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(**convolutions, **sizes, num_hidden_layers=1)
    model = transformers.Wav2Vec2Model(config).feature_extractor.to(device).eval()
    eager, patched, report = with_patched_copy(model, mlp=False, strict=True)
    assert list(report.patched) == ["conv_layers.0.layer_norm"]
    sound = torch.randn(2, 400, device=device)
    assert_close(
        *(torch.autograd.grad(m(sound).sum(), list(m.parameters())) for m in (patched, eager))
    )
    assert launches == NORM


def test_inference_and_a_frozen_table_are_left_to_pytorch(device, at_every_call, launches):
    _, model, report = with_patched_copy(build(device=device), **ONLY_EMBEDDINGS, strict=True)
    with torch.no_grad():
        model(batches(device)[0])
    model.get_input_embeddings().requires_grad_(False)
    outcome(model, batches(device)[0])
    assert not launches and not report.fallbacks


def test_only_large_calls_on_a_gpu_run_the_kernels(device, launches):
    table, norm = nn.Embedding(4, 8, device=device), nn.GroupNorm(2, 4, device=device)
    cake_jit.patch(nn.ModuleList([table, norm]), strict=True)
    for more, expected in (0, {}), (1, LOOKUP | NORM):
        table(torch.zeros(1536 + more, dtype=torch.int64, device=device)).sum().backward()
        norm(torch.ones(1, 4, 2**20 + more, device=device)).sum().backward()
        assert launches == (expected if device.type == "cuda" else {})


def test_the_switches():
    for keywords, patched in [
        ({}, ["0", "1"]),
        ({"embedding": False}, ["1"]),
        ({"mlp": False}, ["1"]),
        ({"norm": False}, []),
        ({"norm": False, "embedding": True}, ["0"]),
    ]:
        assert list(cake_jit.patch(small_model(), **keywords).patched) == patched, keywords
    with pytest.raises(TypeError, match="embedding must be True or False"):
        cake_jit.patch(small_model(), embedding="no")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class InFp32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x)


class Packed(torch.Tensor):
    pass


def with_packed_weight(module):
    module.weight = nn.Parameter(module.weight.detach().as_subclass(Packed))
    return module


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: nn.Embedding(4, 4, max_norm=1.0), "max_norm"),
        (lambda: nn.Embedding(4, 4, sparse=True), "sparse"),
        (lambda: nn.Embedding(4, 4, scale_grad_by_freq=True), "frequency"),
        (lambda: nn.Embedding(4097, 4), "so many narrow rows"),
        (lambda: Scaled(4, 4), "Scaled, which has its own forward"),
        (lambda: InFp32(2, 4), "InFp32, which has its own forward"),
        (lambda: weight_norm(nn.Embedding(4, 4)), "computed"),
        (lambda: with_packed_weight(nn.Embedding(4, 4)), "its weight is a Packed"),
    ],
)
def test_what_computes_something_else_is_skipped(make, why):
    report = cake_jit.patch(make())
    assert not report.patched and why in report.skipped[""]


def test_a_later_change_is_a_fallback(at_every_call, launches):
    eager, patched, report = with_patched_copy(small_model())
    for model in (eager, patched):
        model[0].scale_grad_by_freq = True
        model[1].double().register_forward_pre_hook(lambda _, args: args[0].double())
    assert_close(step(patched), step(eager))
    assert "frequency" in report.fallbacks["0"] and "float64" in report.fallbacks["1"]
    assert not launches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("affine", [False, True])
def test_under_autocast_a_norm_has_pytorchs_dtype(dtype, affine, device, at_every_call):
    eager, patched, _ = with_patched_copy(nn.GroupNorm(2, 8, 1e-5, affine, device, dtype))
    x = torch.randn(2, 8, 24, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(patched(x), eager(x))


@pytest.mark.gpu
def test_a_norm_of_channels_last_has_pytorchs_layout(launches):
    eager, patched, _ = with_patched_copy(nn.GroupNorm(2, 8, device="cuda"))
    x = torch.randn(2, 8, 6, 6, device="cuda").to(memory_format=torch.channels_last)
    with torch.no_grad():
        torch.testing.assert_close(patched(x), eager(x), check_stride=True)
    assert launches == {"group_norm.fwd": 1}


def test_copies_stay_patched_and_unpatch_restores(at_every_call, launches):
    model = small_model()
    before, expected = attributes(model), step(model)
    cake_jit.patch(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    cake_jit.unpatch(model)
    assert attributes(model) == before
    for each in (model, *copies):
        assert_close(step(each), expected)
    assert launches == dict.fromkeys(LOOKUP | NORM, 2)


def test_one_compiled_graph_serves_every_batch(device, at_every_call, launches):
    eager, patched, _ = with_patched_copy(small_model(device), strict=True)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(step(compiled, 3), step(eager, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(step(compiled, 7), step(eager, 7))
    assert launches == dict.fromkeys(LOOKUP | NORM, 2)


def test_a_cache_without_their_kernels_keeps_running(
    at_every_call, empty_cache, monkeypatch, launches
):
    monkeypatch.setenv("CAKE_JIT_NO_COMPILE", "1")
    eager, patched, report = with_patched_copy(small_model())
    assert_close(step(patched), step(eager))
    assert ["is not prebuilt" in report.fallbacks[name] for name in "01"] == [True, True]
    assert not launches


@pytest.mark.parametrize(
    ("keywords", "lines"),
    [
        ({"backward": False}, ["group_norm.fwd dtype=fp16"]),
        ({"backward": False, "autocast": "fp16"}, ["group_norm.fwd dtype=fp32"]),
        ({}, ["embedding.bwd dtype=fp16", "embedding.fwd", *(f"{f} dtype=fp16" for f in NORM)]),
    ],
)
def test_warmup_names_their_forms(keywords, lines, tmp_path):
    _, model, _ = with_patched_copy(small_model("meta").half())
    cake_jit.warmup(model, save_record=tmp_path / "record.txt", **keywords)
    assert sorted((tmp_path / "record.txt").read_text().splitlines()[1:]) == sorted(lines)
