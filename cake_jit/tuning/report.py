"""One self-contained HTML page of a ledger's records and plots."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby

from cake_jit.jit import arch as archs
from cake_jit.jit.choices import assignments
from cake_jit.jit.family import Value
from cake_jit.tuning import liger_table
from cake_jit.tuning.ledger import Measurement, Standing
from cake_jit.tuning.plot import plot

Defaults = Mapping[str, Mapping[str, Value]]  # of the options, by form

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; background: #fff; max-width: 80rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
svg { width: 100%; height: auto }
.table { overflow-x: auto }
table { border-collapse: collapse; white-space: nowrap; font-size: 13px; width: 100% }
th, td { padding: .25rem .4rem; border-bottom: 1px solid #e5e7eb; text-align: left }
.records td:is(:nth-child(1), :nth-child(3), :nth-child(8), :nth-child(9)) {
  white-space: pre-line; overflow-wrap: anywhere; min-width: 8.5rem }
.records td:nth-child(1) { min-width: 14rem }
.records :is(th, td):nth-child(n+4):nth-child(-n+7), .liger :is(th, td):nth-child(n+5) {
  text-align: right; font-variant-numeric: tabular-nums }
.liger td:is(:nth-child(2), :nth-child(4)) { white-space: normal; min-width: 9rem }
.lost { background: #fee2e2 }
.lost td:nth-child(-n+2) { color: #991b1b; font-weight: 600 }
"""
_COLUMNS = [
    "Operation",
    "Workload",
    "Record",
    "Time (\N{MICRO SIGN}s)",
    "Spread",
    "GB/s",
    "Of floor",
]
_COLUMNS += ["Others", "Displaced", "Date"]


def page(standings: Sequence[Standing], defaults: Defaults) -> str:
    """A form that is not in `defaults` is shown with all its options."""
    gpus_first = sorted(standings, key=lambda each: each.record.arch == archs.CPU)
    machines = groupby(gpus_first, key=lambda each: each.record.hardware)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>cake_jit measurements</title>
<style>{_STYLE}</style>
<h1>cake_jit measurements</h1>
<p>The floor is a copy that moves the same number of bytes, timed in the same run. A workload's
record is the fastest of each implementation's latest measurements. Options that are not named have
their defaults.</p>
{"".join(_section(hardware, list(group), defaults) for hardware, group in machines)}</html>
"""


def _section(hardware: str, standings: list[Standing], defaults: Defaults) -> str:
    methods = "; ".join(dict.fromkeys(each.record.method for each in standings))
    beside_liger = liger_table.by_pass(standings)
    standings = [each for each in standings if not liger_table.includes(each.record)]
    of_forms = [each for each in standings if "." in each.record.operation]
    operations = groupby(of_forms, key=lambda each: each.record.contest[:-1])
    groups = [list(group) for _, group in operations]
    plots = [plot(_operation(group[0].record, defaults), group) for group in groups]
    rows = "".join(_row("td", _cells(each, defaults)) for each in standings)
    return f"""<h2>{escape(hardware)}</h2>
<p>Method: {escape(methods)}.</p>
{"".join(_beside_liger(*each) for each in sorted(beside_liger.items(), reverse=True))}
{"<h3>Records</h3>" + _table("records", _COLUMNS, rows) if rows else ""}
<div class="plots">{"".join(plots)}</div>
"""


def _beside_liger(pass_: str, rows: list[liger_table.Row]) -> str:
    body = "".join(_row("td", each.cells(), each.is_lost) for each in rows)
    return f"""<h3>Liger's kernels, {escape(pass_)}</h3>
<p>{liger_table.summary(rows)} Times are in microseconds, and a factor is the peer's time over ours
in the same run.</p>
{_table("liger", liger_table.COLUMNS, body)}"""


def _table(kind: str, columns: Sequence[str], body: str) -> str:
    return f"""<div class="table"><table class="{kind}">
<thead>{_row("th", columns)}</thead>
<tbody>{body}</tbody>
</table></div>
"""


def _operation(measurement: Measurement, defaults: Defaults) -> str:
    usual = defaults.get(measurement.operation, {})
    changed = {
        name: value for name, value in measurement.options.items() if usual.get(name) != value
    }
    if "dtype" not in measurement.options:
        changed = {"dtype": measurement.dtype, **changed}
    return ", ".join([measurement.operation, *assignments(changed)])


def _cells(standing: Standing, defaults: Defaults) -> list[str]:
    record, displaced = standing.record, standing.displaced

    def rival(each: Measurement) -> str:
        return f"{_name(each)} {each.microseconds:.2f}"

    return [
        _operation(record, defaults),
        record.workload,
        _name(record),
        *(record.figures()[name] for name in ("time", "spread", "bandwidth", "share")),
        "\n".join(map(rival, standing.entrants[1:])),
        rival(displaced) if displaced else "",
        record.date[:10],
    ]


def _name(measurement: Measurement) -> str:
    return f"{measurement.implementation} {measurement.hash[:8]}".strip()


def _row(tag: str, cells: Sequence[str], is_lost: bool = False) -> str:
    start = '<tr class="lost">' if is_lost else "<tr>"
    return start + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"
