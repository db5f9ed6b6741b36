"""The demo, the example and the measuring script run."""

import importlib.util
import os
import re
import runpy
import shutil
import sys

import pytest
import torch
from processes import run, script
from support import ROOT, needs

from cake_jit.families.gated_act import workloads
from cake_jit.tuning import ledger, timer

SCRIPTS = ROOT / "scripts"


@pytest.mark.slow
def test_demo(device):
    output = run(sys.executable, SCRIPTS / "demo.py", "--device", device).stdout
    assert len(re.findall(r"mxfp8_\w+ +[0-9a-f]{20} .* equal .*%", output)) == 6


@pytest.mark.slow
def test_a_real_models_tensors(device):
    """With no network, name a file made by the example's --save in TEST_MLP_TENSORS."""
    saved = os.environ.get("TEST_MLP_TENSORS")
    needs(saved or importlib.util.find_spec("transformers"), "transformers")
    arguments = ["--device", device, *(["--load", saved] if saved else [])]
    result = run(sys.executable, SCRIPTS / "examples/real_mlp.py", *arguments, status=None)
    needs("cannot fetch" not in result.stderr, "the model")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(" equal") == 6
    errors = [float(error) for error in re.findall(r"([\d.]+)%", result.stdout)]
    assert len(errors) == 8
    assert max(errors) < 100 * 2**-4 / 3**0.5  # the worst RMS of rounding to three mantissa bits


def test_measure_merges_each_family_and_goes_on_after_a_failure(tmp_path):
    shipped = tmp_path / "reproducible_linear.jsonl"
    before = ledger.read(shutil.copy(ROOT / "routes" / shipped.name, shipped))
    command = [SCRIPTS / "measure", "--family=rms_norm", "--family=reproducible_linear"]
    command += ["--into", tmp_path, "--shape=2x8x64", "--rounds=1", "--device=cpu", "--peer=eager"]
    result = run(*command, env={"PYTHON": sys.executable}, status=1)
    assert "not measured in full: rms_norm" in result.stderr  # which takes two sizes
    after = ledger.read(shipped)
    assert [each for each in before if each not in after] == []
    added = [each for each in after if each not in before]
    assert sorted((each.operation, each.is_routable) for each in added) == [
        ("reproducible_linear", False),
        ("reproducible_linear", True),
        ("reproducible_linear.narrow", True),
        ("reproducible_linear.tiled", True),
    ]


def test_the_worst_held_out_shape_is_kept_for_each_draw(monkeypatch):
    def equal_times(calls, bytes_moved, device, rounds):
        calls[0]()
        return timer.Timing(bytes_moved, 0), [timer.Timing(1e6, 0)]

    monkeypatch.setattr(timer, "time_with_floor", equal_times)
    monkeypatch.setattr(workloads, "drawn_shapes", lambda *_: [(300, 128), (7, 128), (200, 128)])
    worst_cases = runpy.run_path(str(SCRIPTS / "bench_held_out.py"))["worst_cases"]
    found = {(each.operation, each.workload): each for each in worst_cases(torch.device("cpu"))}
    assert len(found) == 4 + 8 * 3
    assert {each.size for each in found.values()} == {7 * 128}
    form = "worst.gated_act.mxfp8_fwd_col"
    assert found[form, "any M, pad_to=128"].bytes > found[form, "any M"].bytes


@pytest.mark.parametrize("status", [0, 1])
def test_qualify_tunes_only_after_the_gpu_tests_of_every_op(tmp_path, status):
    script(tmp_path / "scripts/setup", "")
    script(tmp_path / ".venv/bin/python", f'echo "$*"; [ "$2" != pytest ] || exit {status}')
    qualify = shutil.copy(SCRIPTS / "qualify", tmp_path / "scripts")
    _, tests, *rest = run(qualify, "--budget=5m", status=status).stdout.splitlines()
    assert tests == "-m pytest -q -m gpu tests/contract tests/ops"
    assert rest == ([] if status else ["-m cake_jit tune --all-sizes --budget=5m"])
