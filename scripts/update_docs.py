"""Rewrites the docs' tables and plot from the stored measurements. `--check` only compares."""

import json
import re
import sys
from pathlib import Path

from cake_jit.tuning import ledger, plot

ROOT = Path(__file__).parents[1]
FORMS = [f"{direction}_{sides}" for direction in ("fwd", "bwd") for sides in ("row", "col", "both")]
SHAPES = ["128x128", "4096x2048", "4096x7168", "16384x7168", "131072x8192"]
DECODE = ["1x14336", "16x14336", "256x14336"]
PAGES = ["README.md", "docs/performance.md", "docs/performance-layers.md"]
PEERS = ["SGLang", "torchao compiled"]


def table(header, rows, rules=None):
    lines = [header, rules or ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def spaced(shape):
    return shape.replace("x", " x ")


def time(measurement):
    return f"{measurement.microseconds:.{2 if measurement.microseconds < 100 else 0}f}"


def six_forms(standings):
    def cell(form, shape):
        ours = standings[form, shape].of(ledger.OURS)
        return f"{time(ours)} ({ours.share_of_floor:.1%})"

    return table(["M x K", *FORMS], [[spaced(s), *(cell(f, s) for f in FORMS)] for s in SHAPES])


def against_peers(standings, contests):
    rows = []
    for form, shape in contests:
        standing = standings[form, shape]
        ours, rivals = standing.of(ledger.OURS), map(standing.of, PEERS)
        cells = [
            f"{time(r)} ({r.microseconds / ours.microseconds:.2f}x)" if r else "" for r in rivals
        ]
        rows.append([f"{form}, {spaced(shape)}", time(ours), f"{ours.share_of_floor:.0%}", *cells])
    return table(["Form, M x K", "cake_jit", "Of floor", *PEERS], rows)


def layer_tables():
    """Rows of cells, by script and part, and by number where a part has several tables."""
    found = {}
    for name, part in json.loads((ROOT / "docs/layers.json").read_text()).items():
        for number, lines in enumerate(part["tables"], 1):
            key = f"{name} {number}" if len(part["tables"]) > 1 else name
            found[key] = [line.split(" | ") for line in lines]
    return found


def layers_in_brief(tables):
    def rows(name):
        header, *body = tables[name]
        return {cells[0]: dict(zip(header, cells, strict=True)) for cells in body}

    def factor(cell):
        return re.search(r"([\d.]+)x", cell)[1]

    def span(chosen):
        factors = sorted((factor(row["Liger"]) for row in chosen), key=float)
        return f"{factors[0]} to {factors[-1]}"

    def mlp(tokens):
        """The factors over the best peer at both widths, and which peer that is."""
        chosen = [rows(f"bench_mlp.speed {number}")[f"forward, {tokens}"] for number in (1, 2)]
        peers = ["Eager", "torch.compile", "cuBLAS + Liger", "`LigerMLP`"]
        best = [min((float(row[peer]), peer) for peer in peers)[1] for row in chosen]
        factors = ", ".join(factor(row["Against the best"]) for row in chosen)
        return factors, ", ".join(dict.fromkeys(best))

    norms, steps = rows("bench_norm_and_loss.norm"), rows("bench_model.training")
    backward = span(row for name, row in norms.items() if name.startswith("backward"))
    loss = span(rows("bench_norm_and_loss.loss").values())
    step = ", ".join(factor(steps[n]["Speed"]) for n in ("Patched", 'Patched, `precision="fp8"`'))
    body = [
        ["MLP forward, 1 token, hidden 4096 and 896", mlp(1)[0], "the best of four peers"],
        ["MLP forward, 8192 tokens, hidden 4096 and 896", *mlp(8192)],
        ["RMSNorm backward", backward, "Liger"],
        ["Cross-entropy with backward, in place", loss, "Liger"],
        ["A patched Llama's training step, and with FP8 MLPs", step, "unpatched"],
    ]
    return table(["Work", "Times as fast", "As"], body, rules=["---", "---:", "---"])


def generated():
    """Each file's text as it should be."""
    gpu, cpu = {}, {}
    for standing in ledger.standings(ledger.read(ROOT / "routes/gated_act.jsonl")):
        record = standing.record
        if record.arch == "cpu" or "H100" in record.hardware:
            key = record.operation.partition("mxfp8_")[2], record.workload
            (cpu if record.arch == "cpu" else gpu)[key] = standing
    row, both = ([(form, shape) for shape in SHAPES] for form in ("fwd_row", "fwd_both"))
    decode = [("fwd_row", shape) for shape in DECODE]
    blocks = {
        "six forms": six_forms(gpu),
        "peers": against_peers(gpu, decode + row + both),
        "cpu": against_peers(cpu, [row[1], both[1]]),
        "headline": against_peers(gpu, [decode[0], row[2], row[4], both[2]]),
    }
    layers = layer_tables()
    blocks |= {name: table(header, rows) for name, (header, *rows) in layers.items()}
    blocks["layers"] = layers_in_brief(layers)
    files = {
        path: re.sub(
            r"(?s)(<!-- generated: ([\w. ]+) -->\n).*?(<!-- end -->)",
            lambda match: match[1] + blocks[match[2]] + match[3],
            path.read_text(),
        )
        for path in (ROOT / page for page in PAGES)
    }
    plotted = sorted((gpu[key] for key in decode + row), key=lambda each: each.record.size)
    title = f"Forward rowwise, {plotted[0].record.hardware}"
    return files | {ROOT / "docs/bandwidth.svg": plot.plot(title, plotted)}


def main():
    for path, text in generated().items():
        if sys.argv[1:] != ["--check"]:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date; run scripts/update_docs.py")


if __name__ == "__main__":
    main()
