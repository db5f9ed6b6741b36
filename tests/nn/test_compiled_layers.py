"""A patched model that is compiled layer by layer, as most training code does."""

import pytest
import torch
from nn.models import assert_same_step, batches, build, loss_of, outcome
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import cake_jit


def compile_each_layer(model, dynamic=None):
    """Returns the code of the graphs, as they are made."""
    graphs = []

    def backend(graph, inputs):
        graphs.append("".join(each.code for each in graph.modules() if hasattr(each, "code")))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True, dynamic=dynamic)
    return graphs


def layered(count, device="cpu"):
    return build("qwen3", device, num_hidden_layers=count, use_cache=False, pad_token_id=None)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_28_layers_share_one_graph(checkpointing, device):
    eager, patched = layered(28, device), layered(28, device)
    report = cake_jit.patch(patched, loss=True, strict=True)
    if checkpointing:
        for layer in patched.model.layers:
            layer.mlp = checkpoint_wrapper(layer.mlp)
    graphs = compile_each_layer(patched)
    found, expected = (outcome(model, batches(device)[0]) for model in (patched, eager))
    torch.testing.assert_close(list(found.values()), list(expected.values()), rtol=1e-3, atol=1e-4)
    with torch.autograd.profiler.profile() as profile:
        loss_of(patched, batches(device)[0])
    names = [event.name for event in profile.function_events]
    ops, (code,) = ("gated_mlp", "rms_norm", "norm_rope"), graphs
    assert [names.count(f"cake_jit::{op}") for op in ops] == [28, 57, 28]
    assert [code.count(f"ops.cake_jit.{op}.") for op in ops] == [1, 2, 1]
    assert not report.fallbacks


@pytest.mark.slow
def test_with_dynamic_shapes_all_is_fused_at_any_length():
    """Widths and floats are then symbols too."""
    eager, patched = layered(2), layered(2)
    cake_jit.patch(patched, strict=True)
    graphs, counts = compile_each_layer(patched, dynamic=True), set()
    for length in (7, 5):
        tokens = batches("cpu")[0][:, :length].contiguous()
        found, expected = (outcome(model, tokens) for model in (patched, eager))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        counts.add(len(graphs))
    ops = ("gated_mlp", "rms_norm", "norm_rope")
    assert [graphs[-1].count(f"ops.cake_jit.{op}.") for op in ops] == [1, 2, 1]
    assert len(counts) == 1


def test_layers_that_fall_back_share_a_graph_and_say_so(caplog):
    eager, patched = layered(3).double(), layered(3)
    report = cake_jit.patch(patched)
    graphs = compile_each_layer(patched.double())
    assert_same_step(patched, eager)
    assert ["ops.cake_jit" in code for code in graphs] == [False]
    assert "float64" in report.fallbacks["model.layers.0.mlp"]
    assert "shares its compiled graph" in report.fallbacks["model.layers.0.mlp"]
    assert [record.name for record in caplog.records].count("cake_jit") == 1


def test_strict_holds_in_compiled_code():
    model = layered(1)
    cake_jit.patch(model, norm=False, rope=False, strict=True)
    model.double().model.layers[0].compile(backend="eager")
    with pytest.raises(cake_jit.CakeJitError, match=r"layers\.0\.mlp would fall back.*float64"):
        loss_of(model, batches("cpu")[0])
