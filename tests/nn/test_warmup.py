"""`warmup` of a patched model, and a deployment whose record is older than what `patch` fuses."""

import shutil

import pytest
import torch
from nn.models import assert_same_step, batches, build, outcome
from nn.test_whole_layers import two_layers

import cake_jit
from cake_jit.families.cross_entropy import kernels as loss_kernels
from cake_jit.families.fp8_gemm import steps as fp8_steps
from cake_jit.families.gated_mlp import kernels as mlp_kernels
from cake_jit.jit import cache
from cake_jit.routing.selection import select, units_of


def programs_in(record, arch):
    return set(units_of(select("*", record, {}), [arch]))


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """The usage record of what runs from now on."""
    monkeypatch.setenv("CAKE_JIT_RECORD", str(tmp_path / "ran.txt"))
    monkeypatch.setattr("cake_jit.ops.eager._plans", {})
    loss_kernels._binding.cache_clear()
    mlp_kernels._find.cache_clear()
    fp8_steps.kernel_for.cache_clear()
    return tmp_path / "ran.txt"


@pytest.mark.parametrize(
    ("family", "autocast", "settings"),
    [
        ("qwen3_5_text", None, {"loss": True}),
        ("qwen3", torch.bfloat16, {"loss": True}),
        ("gpt2", torch.bfloat16, {}),
        ("gpt_oss", None, {}),
        ("llama", None, {"precision": "fp8"}),
        ("gpt_oss", None, {"precision": "fp8"}),
    ],
)
@pytest.mark.slow
def test_it_names_all_that_a_step_runs(family, autocast, settings, device, recorded, tmp_path):
    model = two_layers(family, device, torch.float32 if autocast else torch.bfloat16)[1].train()
    cake_jit.patch(model, **settings)
    with torch.autocast(device.type, autocast, enabled=bool(autocast)):
        outcome(model, batches(device)[0])
    cake_jit.warmup(model.to("meta"), save_record=tmp_path / "new/said.txt", autocast=autocast)
    ran, said = (programs_in(each, "sm_90a") for each in (recorded, tmp_path / "new/said.txt"))
    assert ran <= said, recorded.read_text()
    assert len(said) <= 2.5 * len(ran)


def test_nothing_is_built_or_loaded_after_it(device, monkeypatch):
    model = two_layers("nemotron", device)[1].requires_grad_(False)
    model.register_forward_pre_hook(lambda *_: pytest.fail("warmup ran the model"))
    for memo in ("routing.dispatch._bindings", "ops.eager._plans"):
        monkeypatch.setattr(f"cake_jit.{memo}", {})
    cake_jit.warmup(model)
    monkeypatch.setattr(cache, "obtain", None)
    model.model(batches(device)[0])
    with pytest.raises(TypeError, match="not callable"):  # backward was not asked for
        model.model.requires_grad_()(batches(device)[0])[0].sum().backward()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_older_record_keeps_running(compiled, tmp_path, monkeypatch, request, launches):
    (record := tmp_path / "usage.txt").write_text(
        "# cake_jit usage record, version 1\n"
        "rms_norm.fwd dtype=fp32\nrms_norm.bwd dtype=fp32\ngated_mlp.gate_up dtype=fp32\n"
    )
    entries = cache.obtain(list(programs_in(record, "cpu")))
    folder = request.getfixturevalue("empty_cache")
    for entry in entries:
        shutil.copytree(entry.folder, folder.joinpath(*entry.folder.parts[-3:]))
    monkeypatch.setenv("CAKE_JIT_NO_COMPILE", "1")
    torch.compiler.reset()
    for family in ("qwen3", "nemotron"):
        eager, patched, report = two_layers(family)
        if compiled:
            patched.model.layers[0].compile(backend="aot_eager", fullgraph=True)
        assert_same_step(patched, eager)
        assert all("is not prebuilt" in why for why in report.fallbacks.values())
        assert "model.layers.0.self_attn" in report.fallbacks
    assert {"model.layers.0.mlp.act_fn", "model.norm"} < report.fallbacks.keys()
    assert launches["rms_norm.fwd"] == launches["rms_norm.bwd"] == 9


def test_bad_arguments_are_named(tmp_path):
    model = build()
    with pytest.raises(ValueError, match="patch it first"):
        cake_jit.warmup(model)
    cake_jit.patch(model)
    (notes := tmp_path / "notes.txt").write_text("Dear diary\n")
    for keywords, error, message in [
        ({"dtype": "bf16"}, TypeError, "takes save_record, autocast and backward, got dtype"),
        ({"record": notes}, ValueError, "record must be None for a model"),
        ({"autocast": "half"}, ValueError, "half"),
        ({"backward": "no"}, TypeError, "backward must be True or False"),
        ({"save_record": notes}, ValueError, "notes.txt.*not a usage record"),
    ]:
        with pytest.raises(error, match=message):
            cake_jit.warmup(model, **keywords)
    assert notes.read_text() == "Dear diary\n"
    with pytest.raises(ValueError, match="or give save_record"):
        cake_jit.warmup(model.to("meta"))
