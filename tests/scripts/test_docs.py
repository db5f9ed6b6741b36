"""The docs' figures are the stored measurements, and the ops that they name exist."""

import json
import operator
import re
import shutil
import sys

import pytest
import torch
from processes import run
from support import ROOT

import cake_jit

LAYERS, FP8, LOSSES = (f"docs/performance-{name}.md" for name in ("layers", "fp8", "losses"))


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


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md", LAYERS, FP8, LOSSES])
def test_no_table_of_figures_is_kept_by_hand(page):
    rest = re.sub(r"(?s)<!-- generated:.*?<!-- end -->", "", (ROOT / page).read_text())
    rest = re.sub(r"[A-Z]+\d+|fp8\.md", "", rest)  # FP8 is no figure
    assert re.findall(r"(?m)^\|.*\d.*", rest) == []


@pytest.mark.parametrize(
    ("file", "before", "stale"),
    [
        ("README.md", "| 4096 x 7168 | ", "README.md"),
        (LAYERS, "| 8192 x 4096 | ", LAYERS),
        ("docs/performance.jsonl", '"microseconds": ', "README.md"),
    ],
)
def test_a_falsified_figure_is_found(copy, file, before, stale):
    (copy / file).write_text((copy / file).read_text().replace(before, f"{before}1"))
    assert f"{stale} is out of date" in update_docs(copy, "--check", status=1).stderr


def test_a_new_page_declares_its_own_table(copy):
    line = {"version": 2, "operation": "new", "dtype": "", "hardware": "H100", "arch": "sm_90a"}
    line |= {"method": "", "date": "", "implementation": "cake_jit", "microseconds": 20}
    lines = [
        line | {"workload": "1x2", "floor_microseconds": 15},
        line | {"workload": "1x2", "implementation": "Peer", "microseconds": 300, "speedup": 14},
        line | {"workload": "3x4", "flops": 10**8},
        line | {"workload": "3x4", "hardware": "another"},
    ]
    (copy / "routes/new.jsonl").write_text("\n".join(map(json.dumps, lines)))
    marker = "<!-- generated: operation=new workload=3x*|* show=time,share,tflops,speedup -->"
    (copy / "docs/new.md").write_text(f"{marker}\n<!-- end -->")
    update_docs(copy)
    assert (copy / "docs/new.md").read_text().splitlines()[1:-1] == [
        "| Workload | cake_jit | Peer |",
        "| --- | ---: | ---: |",
        "| 3 x 4 | 20.0 (5.0 TFLOP/s) |  |",
        "| 1 x 2 | 20.0 (75%) | 300 (14.00x) |",
    ]


@pytest.mark.parametrize(
    ("marker", "words"),
    [("operation=nothing", "no measurement matches"), ("op=rms_norm", "op is not one of")],
)
def test_a_bad_marker_is_named(copy, marker, words):
    (copy / "docs/new.md").write_text(f"<!-- generated: {marker} -->\n<!-- end -->")
    assert f"new.md has a bad marker: {words}" in update_docs(copy, status=1).stderr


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
