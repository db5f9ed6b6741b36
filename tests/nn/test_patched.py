"""What people do with a model, done with a patched one."""

import copy
import importlib.util
import pickle
import sys

import pytest
import torch
from nn.models import (
    assert_near,
    assert_same_step,
    attributes,
    batches,
    build,
    loss_of,
    outcome,
    pair,
    transformers,
)
from processes import on_ranks, run
from support import ROOT, needs
from torch import nn

import cake_jit


def optional(name):
    needs(importlib.util.find_spec(name), name)
    return importlib.import_module(name)


def mlp_of(model):
    return model.model.layers[0].mlp


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_unpatch_restores_exactly_after_two_patches(family):
    model = build(family)
    before, text, keys = attributes(model), repr(model), list(model.state_dict())
    assert cake_jit.patch(model, loss=True) == cake_jit.patch(model, loss=True)
    assert attributes(model) != before
    assert (repr(model), list(model.state_dict())) == (text, keys)
    for _ in range(2):
        cake_jit.unpatch(model)
        assert attributes(model) == before


def test_unpatch_reaches_under_a_later_wrapper(ops):
    module, x = mlp_of(pair()[1]), torch.randn(2, 32)
    expected, forward = 2 * module(x), module.forward
    module.forward = lambda x: 2 * forward(x)
    cake_jit.unpatch(module)
    torch.testing.assert_close(module(x), expected)
    assert ops == {"gated_mlp": 1}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(clone, family, ops):
    eager, patched = pair(family)
    twin = clone(patched)
    patched.to("meta")
    assert_same_step(twin, eager)
    assert ops.total() == 1
    cake_jit.unpatch(twin)
    assert_same_step(twin, eager, rtol=0, atol=0)
    assert ops.total() == 1


def replica(module):
    """As `nn.DataParallel` makes it. Halved weights stand for the copies on another GPU."""
    double = module._replicate_for_data_parallel()
    for name, each in module._parameters.items():
        setattr(double, name, None if each is None else each / 2)
    for name, each in module._modules.items():
        setattr(double, name, replica(each))
    return double


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_replica_has_its_own_weights(family, ops, norms, losses):
    eager, patched, (tokens,) = build(family), build(family), batches("cpu")
    report = cake_jit.patch(patched, loss=True)
    torch.testing.assert_close(*(loss_of(replica(model), tokens) for model in (patched, eager)))
    assert (ops.total(), norms.total(), losses.total(), report.fallbacks) == (1, 3, 1, {})


@pytest.mark.gpu
def test_data_parallel(ops):
    eager, patched = pair(device="cuda")
    (tokens,), (twin,) = batches("cuda"), nn.parallel.replicate(patched, [0])
    patched.to("meta")
    torch.testing.assert_close(loss_of(twin, tokens), loss_of(eager, tokens))
    assert ops == {"gated_mlp": 1}


@pytest.mark.parametrize("sparsity", [0.0, 0.95])
def test_gemma_3ns_mlp_is_patched_unless_it_is_sparse(sparsity, ops):
    config = transformers.Gemma3nTextConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        activation_sparsity_pattern=[sparsity],
    )
    module = transformers.models.gemma3n.modeling_gemma3n.Gemma3nTextMLP(config)
    x = torch.randn(3, 32)
    expected, report = module(x), cake_jit.patch(module)
    torch.testing.assert_close(module(x), expected)
    assert (list(report.skipped), ops) == (([""], {}) if sparsity else ([], {"gated_mlp": 1}))


def test_experts_with_no_gate_get_their_activation():
    config = transformers.NemotronHConfig(hidden_size=32, moe_intermediate_size=16)
    module = transformers.models.nemotron_h.modeling_nemotron_h.NemotronHExperts(config)
    assert cake_jit.patch(module, experts=False).patched == {"act_fn": "act, relu2"}


def test_it_saves_as_an_ordinary_checkpoint(tmp_path):
    eager, patched = pair()
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_step(loaded, eager, rtol=0, atol=0)


def test_generate(device, ops):
    (tokens,), settings = batches(device), {"max_new_tokens": 4, "do_sample": False}
    eager, patched = (model.generate(tokens, **settings) for model in pair(device=device))
    assert patched.equal(eager)
    assert ops == {"gated_mlp": 4}


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device, ops):
    eager, patched = pair(device=device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(patched, eager)
    assert ops == {"gated_mlp": 2}


def test_a_second_patch_turns_on_recompute(device):
    eager, patched = pair(device=device)

    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
            mlp_of(patched)(torch.randn(100, 32, device=device))
        return sum(sizes)

    before = kept()
    cake_jit.patch(patched, recompute=True)
    assert before - kept() == 2 * 100 * 48  # gate and up
    assert_same_step(patched, eager)


def test_fp8(device):
    needs(device.type == "cpu" or torch.cuda.get_device_capability() >= (9, 0), "FP8 products")
    model, (tokens,) = build(device=device, dtype=torch.bfloat16), batches(device)
    expected = outcome(model, tokens)
    cake_jit.patch(model, precision="fp8")
    found = outcome(model, tokens)
    assert_near(found, expected, 2 * 2**-4)  # twice E4M3's greatest rounding error
    with pytest.raises(AssertionError):
        assert_near(found, expected, 2**-6)


def test_autocast(device, ops):
    eager, patched = pair(device=device)
    (tokens,) = batches(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_near(outcome(patched, tokens), outcome(eager, tokens), 4 * 2**-8)
        assert mlp_of(patched)(torch.randn(2, 32, device=device)).dtype == torch.bfloat16
    assert ops == {"gated_mlp": 2}


@pytest.mark.parametrize(
    ("family", "hooked", "op"),
    [
        ("llama", False, "gated_mlp"),
        ("llama", True, "gated_act"),
        ("mixtral", False, "moe_experts"),
    ],
)
def test_compile(family, hooked, op, device):
    eager, patched = pair(family, device)
    for model in (eager, patched):
        if hooked:
            mlp_of(model).up_proj.register_forward_hook(lambda layer, inputs, y: 2 * y)
        if family == "mixtral":
            model.set_experts_implementation("batched_mm")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        is_thorough = device.type == "cuda" and op == "gated_mlp"
        name = "inductor" if is_thorough else "aot_eager"  # a tenth of the time
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    torch.compiler.reset()
    patched.compile(fullgraph=True, backend=backend)
    assert_same_step(patched, eager)
    assert [f"cake_jit.{op}" in code and "cake_jit.rms_norm" in code for code in graphs] == [True]


def test_export():
    model, tokens = build().eval(), torch.arange(16).view(2, 8)
    cake_jit.patch(model, loss=True)
    exported = torch.export.export(model, (tokens,), {"use_cache": False}).module()
    assert torch.equal(exported(tokens, use_cache=False).logits, model(tokens).logits)

    mlp, x = mlp_of(model), torch.randn(5, model.config.hidden_size)
    exported = torch.export.export(mlp, (x,), dynamic_shapes={"x": {0: torch.export.Dim("m")}})
    assert torch.equal(exported.module()(x[:3]), mlp(x[:3]))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_float64_runs_the_modules_own_code(family, ops):
    eager, patched = pair(family, dtype=torch.float64, experts_implementation="eager")
    assert_same_step(patched, eager, rtol=0, atol=0)
    assert not ops


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("family", ["llama", "falcon_h1"])  # which calls up before the gate
def test_lora(family, patch_first, device, ops):
    peft = optional("peft")

    def adapted(model):
        torch.manual_seed(0)
        targets = {"target_modules": ["gate_proj", "up_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, **targets))

    model = build(family, device)
    eager = adapted(copy.deepcopy(model))
    if patch_first:
        cake_jit.patch(model)
    model = adapted(model)
    if not patch_first:
        (how,) = cake_jit.patch(model, norm=False, rope=False, recompute=True).patched.values()
        assert how.endswith("its layers are still called, so without recompute")
    assert_same_step(model, eager)
    assert ops == {"gated_act": 1}
    assert_same_step(
        model.merge_and_unload().requires_grad_(), eager.merge_and_unload().requires_grad_()
    )
    assert ops == {"gated_act": 1, "gated_mlp": 1}


class Rounded(nn.Linear):
    def forward(self, x):
        return super().forward(x).half().float()


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def doubled(*arguments):
    return tuple(None if each is None else 2 * each for each in arguments[1])


CHANGES = {
    "forward hook": lambda layer: layer.register_forward_hook(lambda _, x, y: 2 * y),
    "forward pre-hook": lambda layer: layer.register_forward_pre_hook(doubled),
    "backward hook": lambda layer: layer.register_full_backward_hook(doubled),
    "backward pre-hook": lambda layer: layer.register_full_backward_pre_hook(doubled),
    "forward": lambda layer: setattr(layer, "forward", lambda x: x @ layer.weight.T * 2),
    "subclass": lambda layer: setattr(layer, "__class__", Rounded),
    "parametrized": lambda layer: nn.utils.parametrize.register_parametrization(
        layer, "weight", Halved()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layer", ["gate_proj", "up_proj", "down_proj"])
def test_a_layer_that_changes_later_is_called(layer, change, ops):
    eager, patched = pair()
    for model in (eager, patched):
        CHANGES[change](getattr(mlp_of(model), layer))
    assert_same_step(
        patched, eager, **{"rtol": 2**-10, "atol": 2**-12} if change == "subclass" else {}
    )
    assert ops == {"gated_act": 1}


def test_quantized_weights(ops):
    optional("torchao")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    eager, patched = map(mlp_of, pair())
    for module in (eager, patched):
        quantize_(module, Int8WeightOnlyConfig())
    x = torch.randn(3, 32)
    torch.testing.assert_close(patched(x), eager(x))
    assert ops == {"gated_act": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
        lambda mlp: setattr(mlp, "act_fn", nn.ReLU()),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_activation_that_changes_later_is_called(family, change, ops):
    eager, patched = build(family), build(family)
    assert cake_jit.patch(patched, norm=False, rope=False).patched
    if family == "mixtral":
        cake_jit.unpatch(mlp_of(patched).gate)  # the router, which rounds in its own way
    for model in (eager, patched):
        change(getattr(mlp_of(model), "experts", mlp_of(model)))
    assert_same_step(patched, eager, rtol=0, atol=0)
    assert not ops


def test_global_hooks_see_the_layers(ops):
    module, seen = mlp_of(pair()[1]), []
    with nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each)):
        module(torch.randn(2, 32))
    assert seen == [module.gate_proj, module.up_proj, module.down_proj, module]
    assert ops == {"gated_act": 1}


@pytest.mark.parametrize("patch_first", [True, False])
@torch.no_grad()
def test_offloading(patch_first, device, ops):
    accelerate = optional("accelerate")
    model, (tokens,) = build(), batches(device)
    expected = loss_of(build(device=device), tokens)
    steps = [cake_jit.patch, lambda model: accelerate.cpu_offload(model, device)]
    for step in steps if patch_first else reversed(steps):
        step(model)
    assert mlp_of(model).up_proj.weight.is_meta
    for step in (lambda model: None, cake_jit.unpatch):
        step(model)
        torch.testing.assert_close(loss_of(model, tokens), expected)
        assert ops == {"gated_act": 1}


def test_beside_a_replaced_rope(monkeypatch, ops):
    eager, patched = pair()
    modeling, calls = sys.modules[type(eager).__module__], []
    rope = modeling.apply_rotary_pos_emb
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda *a: calls.append(a) or rope(*a))
    assert_same_step(patched, eager)
    assert (len(calls), ops) == (2, {"gated_mlp": 1})


@pytest.mark.gpu
def test_beside_ligers_rope(monkeypatch, ops):
    liger = pytest.importorskip("liger_kernel.transformers")
    eager, patched = pair(device="cuda")
    modeling, (tokens,) = sys.modules[type(eager).__module__], batches("cuda")
    expected, rope = outcome(eager, tokens), modeling.apply_rotary_pos_emb
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", rope)  # to have it put back
    liger.apply_liger_kernel_to_llama(
        rope=True, swiglu=False, rms_norm=False, fused_linear_cross_entropy=False, model=patched
    )
    assert modeling.apply_rotary_pos_emb is not rope
    torch.testing.assert_close(outcome(patched, tokens), expected)
    assert ops == {"gated_mlp": 1}


@pytest.mark.slow
def test_ddp_fsdp2_and_tensor_parallelism():
    assert on_ranks(ROOT / "tests/nn/in_parallel.py").stdout.splitlines() == [
        "ddp: gated_mlp rms_norm",
        "fsdp2: gated_mlp rms_norm",
        "fsdp2_by_layer: gated_act rms_norm",
        "tensor_parallel: gated_act",  # the norm is given a subclass that awaits the all-reduce
        "with_dtensors: ",
        "sequence_parallel: gated_act",
    ]


@pytest.mark.slow
def test_the_benchmark(tmp_path):
    script = [sys.executable, ROOT / "scripts/bench_model.py", "--tiny", "--rounds=1"]
    script += ["--table", tmp_path / "losses.csv"]
    output = run(*script, "--ledger", tmp_path / "l.jsonl", env={"OMP_NUM_THREADS": 1}).stdout
    assert output.count("mean loss") == 6
    assert (tmp_path / "losses.csv").read_text().startswith("Steps,BF16,patched,FP8\n1 to 1,")
    assert (tmp_path / "l.jsonl").read_text().count('"speedup"') == 4


@pytest.mark.slow
def test_the_benchmark_of_whole_models(tmp_path):
    script = [sys.executable, ROOT / "scripts/bench_qwen3.py", "--tiny", "--rounds=1"]
    run(*script, "--model=Qwen3-0.6B", "--ledger", tmp_path / "l.jsonl", env={"OMP_NUM_THREADS": 1})
    assert (tmp_path / "l.jsonl").read_text().count('"speedup"') == 1 + 3
