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
  plots: all('svg').filter((each) => each.getBoundingClientRect().height > 150).length,
  points: all('circle').length,
  clipped: all('svg text, circle').filter(outside).map((each) => each.textContent),
  overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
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
    odd = dataclasses.replace(ledger.read(shipped)[0], hardware=HOSTILE, implementation="<b>&")
    ledger.append(tmp_path / "odd.jsonl", [odd])
    cli("report", shipped, tmp_path / "odd.jsonl", "-o", tmp_path / "report.html")

    measurements = [*ledger.read(shipped), odd]
    contests = {each.contest for each in measurements}
    seen = inspect(tmp_path, width)
    assert seen.pop("headings") == sorted({each.hardware for each in measurements})
    assert seen == {
        "title": "cake_jit measurements",
        "rows": len(contests),
        "plots": len({contest[:-1] for contest in contests}),
        "points": len(measurements) + len(contests),  # each has its floor
        "clipped": [],
        "overflow": False,
        "foreign": 0,
    }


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
