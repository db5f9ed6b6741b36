"""One self-contained HTML page of a ledger's records and plots."""

from collections.abc import Sequence
from html import escape
from itertools import groupby

from cake_jit.tuning.ledger import Measurement, Standing
from cake_jit.tuning.plot import plot

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; background: #fff; max-width: 76rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
svg { width: 100%; height: auto }
.table { overflow-x: auto }
table { border-collapse: collapse; white-space: nowrap; font-size: 13px; width: 100% }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #e5e7eb; text-align: left }
td:nth-child(8), td:nth-child(9) { white-space: normal; min-width: 9rem }
:is(th, td):nth-child(n+4):nth-child(-n+7) { text-align: right; font-variant-numeric: tabular-nums }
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


def page(standings: Sequence[Standing]) -> str:
    machines = groupby(standings, key=lambda each: each.record.hardware)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>cake_jit measurements</title>
<style>{_STYLE}</style>
<h1>cake_jit measurements</h1>
<p>The floor is a copy that moves the same number of bytes, timed in the same run. A workload's
record is the fastest of each implementation's latest measurements.</p>
{"".join(_section(hardware, list(group)) for hardware, group in machines)}</html>
"""


def _section(hardware: str, standings: list[Standing]) -> str:
    methods = "; ".join(dict.fromkeys(each.record.method for each in standings))
    operations = groupby(standings, key=lambda each: each.record.contest[:-1])
    plots = [plot(_operation(group[0].record), group) for group in (list(g) for _, g in operations)]
    rows = "".join(_row("td", _cells(each)) for each in standings)
    return f"""<h2>{escape(hardware)}</h2>
<p>Method: {escape(methods)}.</p>
<div class="plots">{"".join(plots)}</div>
<div class="table"><table>
<thead>{_row("th", _COLUMNS)}</thead>
<tbody>{rows}</tbody>
</table></div>
"""


def _operation(measurement: Measurement) -> str:
    options = [f"{name}={value}" for name, value in measurement.options.items() if name != "dtype"]
    return ", ".join([measurement.operation, measurement.dtype, *options])


def _cells(standing: Standing) -> list[str]:
    record, displaced = standing.record, standing.displaced

    def rival(each: Measurement) -> str:
        return f"{_name(each)} {each.microseconds:.2f}"

    return [
        _operation(record),
        record.workload,
        _name(record),
        f"{record.microseconds:.2f}",
        f"{record.spread:.1%}",
        f"{record.gigabytes_per_second:.1f}",
        f"{record.share_of_floor:.1%}",
        "; ".join(map(rival, standing.entrants[1:])),
        rival(displaced) if displaced else "",
        record.date[:10],
    ]


def _name(measurement: Measurement) -> str:
    return f"{measurement.implementation} {measurement.hash[:8]}".strip()


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"
