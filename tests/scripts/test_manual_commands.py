"""The manual's shell examples run on the CPU, with `cake-jit` in this process."""

import functools
import json
import math
import re
import runpy
import shlex
import sys

import pytest
from manual import blocks
from support import ROOT

from cake_jit import cli
from cake_jit.cli import measuring, prewarm
from cake_jit.jit.program import HOST
from cake_jit.tuning.subject import Subject

# These need the network or Liger, or run for minutes. tests/hosts and the other files here run
# the server and the scripts.
NOT_RUN_HERE = (
    "pip install ",
    "CAKE_JIT_VLLM=1 vllm serve ",
    "scripts/demo",
    "scripts/test",
    "python scripts/bench_liger.py ",
)
ADDED_FLAGS = {
    "bench": ["--device=cpu", "--rounds=1", "--tolerance=1000000"],  # one round is noisy
    "tune": ["--device=cpu"],
}
QWEN3_FP8 = {
    "model_type": "qwen3",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def lines_of(block):
    return [line for line in block.code.splitlines() if not line.startswith(NOT_RUN_HERE)]


EXAMPLES = [each for each in blocks("sh", "") if lines_of(each)]


def narrow(monkeypatch, owner, name, choose):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: choose(real(*args, **keywords)))


def one_small_shape(shapes):
    return [tuple(min(size, 128) for size in min(shapes, key=math.prod))]


@pytest.fixture
def narrowed(monkeypatch):
    """As written, most commands build or time hundreds of programs, and no flag would stop that.

    So each makes its whole choice, which checks its names, and then goes on with one of each thing.
    """

    def one_shape_each(shapes):
        return {subject: one_small_shape(each) for subject, each in shapes.items()}

    def one_kernel_an_arch(units):
        return list({each.arch: each for each in reversed(units) if each.arch != HOST}.values())

    narrow(monkeypatch, measuring, "subjects", lambda subjects: subjects[:1])
    narrow(monkeypatch, measuring, "shapes", one_shape_each)
    narrow(monkeypatch, Subject, "drawn_shapes", one_small_shape)
    narrow(monkeypatch, Subject, "candidates", lambda programs: programs[:1])
    narrow(monkeypatch, prewarm, "units_of", one_kernel_an_arch)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's folder, with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    (record,) = (each.code for each in blocks("", "") if "usage record, version" in each.code)
    (tmp_path / "usage.txt").write_text(record)
    (model := tmp_path / "Qwen/Qwen3-8B-FP8").mkdir(parents=True)  # so the Hub is not asked
    (model / "config.json").write_text(json.dumps(QWEN3_FP8))
    return tmp_path


def run_line(line, monkeypatch):
    words = shlex.split(line, comments=True)
    is_export = words[0] == "export"
    with monkeypatch.context() as for_this_line:
        words = words[1:] if is_export else words
        while words and re.match(r"\w+=", words[0]):
            (monkeypatch if is_export else for_this_line).setenv(*words.pop(0).split("=", 1))
        match words:
            case ["cake-jit", command, *arguments]:
                assert cli.main([command, *arguments, *ADDED_FLAGS.get(command, [])]) == 0, line
            case ["python", script]:
                for_this_line.setattr(sys, "argv", [script])
                runpy.run_path(script, run_name="__main__")
            case _:
                assert is_export, f"no test runs {line}"


@pytest.mark.slow
@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: block.page.name)
def test_the_commands_run(block, folder, narrowed, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("CAKE_JIT_LEDGER", str(folder / "ledger.jsonl"))
    run = functools.partial(run_line, monkeypatch=monkeypatch)
    if "before.jsonl" in block.code:
        run("cake-jit bench --ledger before.jsonl")
        capsys.readouterr()
    for line in lines_of(block):
        run(line.replace("$PWD", str(folder)).replace("/app/", f"{folder}/app/"))
        assert line.startswith("export") or capsys.readouterr().out
    if "export CAKE_JIT_ROUTES" in block.code:
        run("cake-jit routes check")
