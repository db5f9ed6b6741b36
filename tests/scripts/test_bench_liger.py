"""The table of Liger's kernels is whole, and its sides do the same work."""

import importlib
import sys

import pytest
import torch
from support import ROOT

from cake_jit.ops.benchmark import BOTH, FORWARD
from cake_jit.ops.workload import spell_shape
from cake_jit.routing.table import current_table
from cake_jit.tuning import evidence, ledger, liger_table, op_bench

CPU = torch.device("cpu")
NAMES = """
rms_norm megatron_rms_norm fused_add_rms_norm layer_norm group_norm megatron_swiglu relu_squared
swiglu geglu fused_moe embedding rope llama4_rope softmax sparsemax fused_neighborhood_attention
multi_token_attention cross_entropy megatron_cross_entropy fused_linear_cross_entropy kl_div jsd tvd
fused_linear_jsd distill_jsd_loss distill_cosine_loss fused_linear_grpo_loss kto_loss
fused_linear_simpo_loss fused_linear_orpo_loss fused_linear_cpo_loss
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("bench_liger")


def test_the_table_has_the_31_kernels(script):
    assert len(script.KERNELS) == 31
    assert set(script.KERNELS) == set(NAMES.split())


def test_the_reports_ledgers_have_each_kernel_beside_ligers(script):
    lines = ledger.read_existing(evidence.ledgers_of(current_table()))
    tables = liger_table.by_pass(ledger.standings(lines))
    for pass_ in FORWARD, BOTH:
        timed = {(row.cells()[0], row.ours.workload) for row in tables[pass_] if row.peer("Liger")}
        assert timed == {(name, spell_shape(each.shape)) for name, each in script.KERNELS.items()}


@pytest.mark.parametrize("name", NAMES.split())
def test_our_side_agrees_with_the_eager_one(script, name):
    kernel = script.KERNELS[name]
    inputs = script.draw(kernel, kernel.tiny, CPU)
    for pass_ in FORWARD, BOTH:
        ours, eager = (
            op_bench.Pass(pass_, inputs, kernel.constants, function).first_results()
            for function in (kernel.ours, kernel.eager)
        )
        assert script.disagreement(script.errors(eager, ours)) == ""
        assert any(each in inputs for each in ours) == (pass_ == BOTH)  # the gradients


def test_a_wrong_peer_is_named_and_a_failure_stops_nothing(script, monkeypatch, tmp_path, capsys):
    def fail(x):
        raise RuntimeError("no such kernel")

    def doubles_the_gradient(x):
        y = good.eager(x)
        return 2 * y - y.detach()

    good = script.KERNELS["relu_squared"]
    kernels = {
        "missing": good._replace(ours=fail),
        "alone": good._replace(liger=fail),
        "wrong": good._replace(liger=doubles_the_gradient),
        "nan": good._replace(liger=lambda x: x * torch.nan),
        "right": good._replace(liger=good.eager, note="It does less."),
    }
    monkeypatch.setattr(script, "KERNELS", kernels)
    monkeypatch.setattr(script, "clean_up", lambda: None)
    flags = ["--tiny", "--rounds=1", "--peer=Liger", f"--pass={BOTH}", f"--ledger={tmp_path}/l"]
    monkeypatch.setattr(sys, "argv", ["bench_liger.py", *flags])
    with pytest.raises(SystemExit, match=r"not measured in full: missing, alone$"):
        script.main()

    peers = [each for each in ledger.read(tmp_path / "l") if each.implementation == "Liger"]
    assert {each.operation: each.params for each in peers} == {
        "liger:wrong": {"disagrees": "the gradient of x by 100%"},
        "liger:nan": {"disagrees": "output 0 by nan%, the gradient of x by nan%"},
        "liger:right": {"note": "It does less."},
    }
    printed = capsys.readouterr().out
    assert "alone, forward+backward: Liger did not run." in printed
    assert "Liger disagrees in the gradient of x by 100%." in printed
