"""The demo, the example and the peer benchmark run."""

import importlib.util
import os
import re
import shutil
import sys

import pytest
import torch
from processes import run, script
from support import ROOT, needs

SCRIPTS = ROOT / "scripts"


def test_demo(device):
    output = run(sys.executable, SCRIPTS / "demo.py", "--device", device).stdout
    assert len(re.findall(r"mxfp8_\w+ +[0-9a-f]{20} .* equal .*%", output)) == 6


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


def test_peer_benchmark():
    needs(importlib.util.find_spec("torchao"), "torchao")
    if torch.__version__ < "2.13":
        pytest.skip("Inductor cannot compile torchao's MXFP8 for the CPU in this torch")
    parts = ["--part=kernels", "--part=scaled", "--part=host"]
    command = [SCRIPTS / "bench_peers.py", *parts, "--shape=128x128", "--rounds=1", "--device=cpu"]
    output = run(sys.executable, *command).stdout
    assert re.search(r"\| fwd both \| 128 x 128 \| [\d.]+ \| [\d.]+ \|  \| [\d.]+ \|", output)
    assert "backward both, `out=`" in output


@pytest.mark.parametrize("status", [0, 1])
def test_qualify_tunes_only_after_the_gpu_tests_of_every_op(tmp_path, status):
    script(tmp_path / "scripts/setup", "")
    script(tmp_path / ".venv/bin/python", f'echo "$*"; [ "$2" != pytest ] || exit {status}')
    qualify = shutil.copy(SCRIPTS / "qualify", tmp_path / "scripts")
    _, tests, *rest = run(qualify, "--budget=5m", status=status).stdout.splitlines()
    assert tests == "-m pytest -q -m gpu tests/ops"
    assert rest == ([] if status else ["-m cake_jit tune --all-sizes --budget=5m"])
