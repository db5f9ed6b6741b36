"""The docs' figures are the stored measurements, and the ops that they name exist."""

import operator
import re
import shutil
import sys
import textwrap

import pytest
import torch
from processes import run
from support import ROOT

import cake_jit

LAYERS = "docs/performance-layers.md"


def update_docs(root, *arguments, **keywords):
    return run(sys.executable, root / "scripts/update_docs.py", *arguments, **keywords)


@pytest.fixture
def copy(tmp_path):
    for folder in ("docs", "routes", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_figures_are_the_stored_measurements():
    update_docs(ROOT, "--check")


@pytest.mark.parametrize("page", ["README.md", LAYERS])
def test_no_table_of_figures_is_kept_by_hand(page):
    rest = re.sub(
        r"(?s)<!-- generated: [\w. ]+ -->\n.*?<!-- end -->", "", (ROOT / page).read_text()
    )
    assert re.findall(r"(?m)^\|.*\d.*", re.sub(r"[A-Z]+\d+", "", rest)) == []  # FP8 is no figure


@pytest.mark.parametrize(
    ("file", "before", "stale"),
    [
        ("README.md", "| RMSNorm backward | ", "README.md"),
        ("docs/performance.md", "| 4096 x 2048 | ", "docs/performance.md"),
        (LAYERS, "| with backward, 1024 | ", LAYERS),
        ("docs/layers.json", '"with backward, 1024 | ', LAYERS),
    ],
)
def test_a_falsified_figure_is_found(copy, file, before, stale):
    (copy / file).write_text((copy / file).read_text().replace(before, f"{before}1", 1))
    assert f"{stale} is out of date" in update_docs(copy, "--check", status=1).stderr


def test_what_a_benchmark_saves_reaches_the_docs(copy):
    code = """
        import argparse, tables

        def training():
            tables.heading("A step", "Model", "Speed", "Note")
            tables.row("Patched", "7.01x", "")
            tables.row('Patched, `precision="fp8"`', "8.02x", 3)

        tables.run([training], argparse.Namespace(part=None, save=True), "a test")
    """
    (copy / "scripts/bench_model.py").write_text(textwrap.dedent(code))
    printed = run(sys.executable, copy / "scripts/bench_model.py").stdout
    update_docs(copy)
    assert printed[printed.index("|") :] in (copy / LAYERS).read_text()
    assert "| 7.01, 8.02 | unpatched |" in (copy / "README.md").read_text()


def exists(owner, name):
    try:
        return operator.attrgetter(name)(owner) is not None
    except AttributeError:
        return False


def test_the_ops_that_the_docs_name_exist():
    functions = [name for name in cake_jit.__all__ if callable(getattr(cake_jit, name))]
    section = (ROOT / "docs/api.md").read_text().partition("## Ops")[2].partition("\n## ")[0]
    names, ops = (
        re.findall(r"`(.*?)`", t) for t in re.findall(r"(?m)^\| -.*\n((?:\|.*\n)+)", section)
    )
    assert [name for name in names if not exists(cake_jit, name)] == []
    assert [name for name in ops if not exists(torch.ops.cake_jit, name)] == []

    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    # A pattern such as `<function>_out` promises more than can be checked, and so fails too.
    named = re.findall(r"torch\.ops\.cake_jit\.([\w<>]+)", text)
    named += re.findall(rf"`((?:{'|'.join(functions)}|<\w+>)(?:_backward|_out)+)\b", text)
    assert "rms_norm_out" in named
    assert [name for name in named if not exists(torch.ops.cake_jit, name)] == []
