"""`cake-jit report`, in a real browser."""

import dataclasses
import html
import json
import os
import re
import shutil

import pytest
from processes import cli, run
from support import FIXTURES, ROOT, needs

from cake_jit.tuning import ledger

GPU = "NVIDIA H100 80GB HBM3"
HOSTILE = "<img src=x onerror=\"document.title='ran'\"></svg>&amp;"
# The frame has a phone's width or a desktop's, whatever the window's is.
PROBE = """<!doctype html><iframe src="report.html" width="WIDTH" height="900" onload="
const page = contentDocument, all = (query) => [...page.querySelectorAll(query)];
const outside = (each) => {
  const a = each.getBoundingClientRect(), b = each.ownerSVGElement.getBoundingClientRect();
  return a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom;
};
document.body.textContent = JSON.stringify({
  title: page.title,
  headings: all('h2').map((each) => each.textContent),
  rows: all('tbody tr').length,
  tinted: all('tbody tr').filter((each) => getComputedStyle(each).backgroundColor
    != 'rgba(0, 0, 0, 0)').map((each) => [...each.cells].map((cell) => cell.textContent)),
  plots: all('svg').filter((each) => each.getBoundingClientRect().height > 150).length,
  points: all('circle').length,
  clipped: all('svg text, circle').filter(outside).map((each) => each.textContent),
  overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  hidden: all('td').filter((each) => each.getBoundingClientRect().right
    > each.closest('.table').getBoundingClientRect().right + 1).length,
  foreign: all('script, img, [src], link:not([href^=data])').length
    + contentWindow.performance.getEntriesByType('resource').length,
});"></iframe>"""


def inspect(folder, width):
    browser = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    needs(browser, "Chromium")
    (folder / "probe.html").write_text(PROBE.replace("WIDTH", str(width)))
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    )
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    words = [f"--{flag}" for flag in flags.split()]
    dom = run(
        browser, *words, f"--user-data-dir={folder}/profile", (folder / "probe.html").as_uri()
    ).stdout
    return json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1]))


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page(tmp_path, width):
    shipped = ROOT / "routes/gated_act.jsonl"
    odd = dataclasses.replace(
        ledger.read(FIXTURES / "ledger_v2.jsonl")[0], hardware=HOSTILE, implementation="<b>&"
    )
    ledger.append(tmp_path / "odd.jsonl", [odd])
    cli("report", shipped, tmp_path / "odd.jsonl", "-o", tmp_path / "report.html")

    measurements = [*ledger.read(shipped), odd]
    contests = {each.contest for each in measurements}
    of_forms = [each.contest for each in measurements if "." in each.operation]
    seen = inspect(tmp_path, width)
    assert seen.pop("headings") == [GPU, "NVIDIA H200", HOSTILE, "AMD EPYC (AVX-512), 2 threads"]
    assert bool(seen.pop("hidden")) == (width == 390)  # on a phone, the table scrolls
    assert seen == {
        "title": "cake_jit measurements",
        "rows": len(contests),
        "tinted": [],
        "plots": len({contest[:-1] for contest in of_forms}),
        "points": len(of_forms) + len(set(of_forms)),  # each has its floor
        "clipped": [],
        "overflow": False,
        "foreign": 0,
    }


def test_every_cell_of_the_shipped_ledgers_is_in_view_on_a_laptop(tmp_path):
    cli("report", *ROOT.glob("routes/*.jsonl"), "-o", tmp_path / "report.html")
    seen = inspect(tmp_path, 1300)
    assert (seen["headings"][0], seen["hidden"], seen["clipped"]) == (GPU, 0, [])


def test_the_rows_that_we_lose_are_marked(tmp_path):
    ours = dataclasses.replace(
        ledger.read(FIXTURES / "ledger_v2.jsonl")[0],
        implementation=ledger.OURS,
        workload="2x3",
        options={"pass": "forward"},
        microseconds=200,
    )
    lines = []
    for kernel, peer, speedup in [
        ("won", "Liger", 1.5),
        ("level", "Liger", 0.995),
        ("lost", "Liger", 0.98),
        ("behind", "eager", 0.5),
    ]:
        lines.append(dataclasses.replace(ours, operation=f"liger:{kernel}"))
        theirs = {"microseconds": 200 * speedup, "speedup": speedup, "params": {"note": HOSTILE}}
        lines.append(dataclasses.replace(lines[-1], implementation=peer, **theirs))
    ledger.append(tmp_path / "l.jsonl", lines)
    cli("report", "l.jsonl", "-o", "report.html", cwd=tmp_path)

    seen = inspect(tmp_path, 1280)
    assert (seen["rows"], seen["hidden"], seen["foreign"]) == (4, 0, 0)
    assert seen["tinted"] == [
        ["behind", "Lost to eager", "2x3", HOSTILE, "200", "", "100 (0.50x)", ""],
        ["lost", "Lost to Liger", "2x3", HOSTILE, "200", "196 (0.98x)", "", ""],
    ]
    counts = "beside Liger: 3. Lost to Liger by more than 1%: 1. Lost to PyTorch alone: 1."
    assert counts in (tmp_path / "report.html").read_text()


def test_only_options_that_differ_from_the_defaults_are_named(tmp_path):
    usual = ledger.read(FIXTURES / "ledger_v2.jsonl")[0]
    changed = {**usual.options, "dtype": "fp16", "weighted": True}
    measurements = [
        usual,
        dataclasses.replace(usual, dtype="float16", options=changed),
        dataclasses.replace(usual, operation="unknown.form", options={"wide": False}),
    ]
    ledger.append(tmp_path / "l.jsonl", measurements)
    cli("report", "l.jsonl", "-o", "page.html", cwd=tmp_path)
    page = (tmp_path / "page.html").read_text()
    labels = [usual.operation, f"{usual.operation}, dtype=fp16, weighted=true"]
    labels.append("unknown.form, dtype=bfloat16, wide=false")
    assert re.findall("<tr><td>(.*?)</td>", page) == labels
    assert re.findall('aria-label="(.*?)"', page) == labels

    result = cli("report", "l.jsonl", cwd=tmp_path, env={"CAKE_JIT_ROUTES": "missing.toml"})
    assert "showing every option" in result.stderr


def test_json_and_errors(tmp_path):
    result = cli("report", FIXTURES / "ledger_v1.jsonl", "--json", cwd=tmp_path)
    (workload,) = json.loads(result.stdout)["workloads"]
    assert workload["record"]["implementation"] == "cake_jit"
    assert workload["displaced"]["implementation"] == "torchao compiled"
    (tmp_path / "empty.jsonl").touch()
    assert "no measurement" in cli("report", "empty.jsonl", cwd=tmp_path, status=1).stderr
    shutil.copy(FIXTURES / "ledger_v1.jsonl", tmp_path / "mine.jsonl")
    assert "is not a page" in cli("report", "-o", "mine.jsonl", cwd=tmp_path, status=1).stderr
    cli("report", "mine.jsonl", cwd=tmp_path)  # an earlier page may be replaced
