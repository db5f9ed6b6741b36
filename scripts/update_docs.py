"""Rewrites the docs' tables and plot from the ledgers. `--check` only compares.

A table is declared in its page's marker. CONTRIBUTING.md has the syntax.
"""

import csv
import itertools
import re
import shlex
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from cake_jit.jit.choices import assignments
from cake_jit.routing.table import current_table
from cake_jit.tuning import ledger, liger_table, plot

ROOT = Path(__file__).parents[1]
MARKER = r"(?s)(<!-- generated:(.*?)-->\n).*?(<!-- end -->)"
FIELDS = ["operation", "pass", "options", "workload", "hardware", "implementation"]
DEFAULTS = {"hardware": "*H100*", "columns": "implementation", "show": "time,share,speedup"}


def describe(measurement):
    """Its fields and figures, as text."""
    operation, options = measurement.operation, dict(measurement.options)
    if operation in current_table().forms():
        options = current_table().family_of(operation).options.changed(options)
    pass_, time = options.pop("pass", ""), measurement.microseconds
    texts = [operation, pass_, " ".join(assignments(options)), measurement.workload]
    texts += [measurement.hardware, measurement.implementation]
    found = dict(zip(FIELDS, texts, strict=True)) | measurement.figures(share=".0%")
    found["time"] = f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"
    found |= {"milliseconds": f"{time / 1e3:.1f}", "seconds": f"{time / 1e6:.3g}"}
    return found | ({"share": "", "tflops": ""} if measurement.speedup else {})


def select(lines, globs):
    """In the order in which the alternatives are written."""
    if strange := globs.keys() - set(FIELDS):
        raise ValueError(f"{min(strange)} is not one of {', '.join(FIELDS)}")
    for choice in itertools.product(*(each.split("|") for each in globs.values())):
        pairs = list(zip(globs, choice, strict=True))
        yield from (line for line in lines if all(fnmatchcase(line[f], g) for f, g in pairs))


def label(field, text):
    if field == "operation":
        is_model = text[0].isupper()
        return text if is_model else f"`{text.rpartition('.')[2]}`"
    if field == "workload":
        return re.sub(r"(?<=\d)x(?=\d)", " x ", text)
    return f"`{text}`" if field == "options" and text else text


def markdown(rows, labels):
    """The first row is the header, and the first `labels` columns are not figures."""
    header, *rest = rows
    text = [header, ["---"] * labels + ["---:"] * (len(header) - labels), *rest]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in text)


def beside_liger(standings, pass_):
    hardware = DEFAULTS["hardware"]
    tables = liger_table.by_pass(s for s in standings if fnmatchcase(s.record.hardware, hardware))
    if pass_ not in tables:
        raise ValueError(f"no measurement matches liger={pass_}")
    text = [liger_table.COLUMNS]
    for row in tables[pass_]:
        kernel, result, shape, *rest = row.cells()
        result = f"**{result}**" if row.is_lost else result
        text.append([f"`{kernel}`", result, label("workload", shape), *rest])
    return f"{liger_table.summary(tables[pass_])}\n\n{markdown(text, liger_table.LABELS)}"


def table(standings, lines, declaration):
    if match := re.fullmatch(r"\s*liger=(\S+)\s*", declaration):
        return beside_liger(standings, match[1])
    if match := re.fullmatch(r"\s*csv=(\S+)\s*", declaration):
        return markdown(csv.reader((ROOT / "docs" / match[1]).read_text().splitlines()), 1)
    chosen = []
    for selection in declaration.strip().splitlines():
        globs = DEFAULTS | dict(word.split("=", 1) for word in shlex.split(selection))
        across, show = globs.pop("columns"), globs.pop("show").split(",")
        if not (found := list(select(lines, globs))):
            raise ValueError(f"no measurement matches {selection.strip()}")
        for line in found:
            first, *rest = [line[name] for name in show if line[name]] or [""]
            chosen.append(line | {"cell": f"{first} ({', '.join(rest)})" if rest else first})

    down = [f for f in FIELDS if f != across and len({line[f] for line in chosen}) > 1]
    columns = list(dict.fromkeys(line[across] for line in chosen))
    rows = {}
    for line in chosen:
        rows.setdefault(tuple(label(f, line[f]) for f in down), {})[line[across]] = line["cell"]
    text = [[*map(str.capitalize, down), *(label(across, each) for each in columns)]]
    text += [[*row, *(cells.get(each, "") for each in columns)] for row, cells in rows.items()]
    return markdown(text, len(down))


def generated():
    """Each file, and its text as it should be."""
    ledgers = [*ROOT.glob("routes/*.jsonl"), *ROOT.glob("docs/*.jsonl")]
    standings = ledger.standings(ledger.read_existing(ledgers), current_table().defaults())
    lines = [
        describe(each)
        for standing in standings
        for each in sorted(standing.entrants, key=lambda m: (bool(m.speedup), m.implementation))
    ]

    def fill(marker):
        return marker[1] + table(standings, lines, marker[2]) + marker[3]

    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        try:
            yield page, re.sub(MARKER, fill, page.read_text())
        except (ValueError, KeyError, FileNotFoundError) as error:
            sys.exit(f"{page} has a bad marker: {error}")
    contest = ("NVIDIA H100 80GB HBM3", "gated_act.mxfp8_fwd_row")
    plotted = [each for each in standings if each.record.contest[:2] == contest]
    yield ROOT / "docs/bandwidth.svg", plot.plot(f"Forward rowwise, {contest[0]}", plotted)


if __name__ == "__main__":
    for path, text in generated():
        if sys.argv[1:] != ["--check"]:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date; run scripts/update_docs.py")
