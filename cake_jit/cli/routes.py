"""`cake-jit routes list`, `explain` and `check`"""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cake_jit.cli import common, routes_add
from cake_jit.jit import arch as archs
from cake_jit.jit.choices import assignments
from cake_jit.jit.family import Values
from cake_jit.routing import gpu_names
from cake_jit.routing.record import ANY_GPU, MAX_SIZE, Record, parse_archs, parse_size, spell_size
from cake_jit.routing.route_file import user_paths
from cake_jit.routing.table import Table, current_table
from cake_jit.tuning.evidence import STALE, Evidence


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="show the records, with hashes and evidence")
    common.add_form(listing)
    listing.add_argument("--arch", metavar="LIST", help="only the records that can serve these")
    listing.set_defaults(run=_list)

    explain = actions.add_parser("explain", help="say which record serves a call, and why")
    explain.add_argument("--form", required=True)
    explain.add_argument("--arch", required=True)
    size = explain.add_mutually_exclusive_group(required=True)
    size.add_argument("--size", help="such as 1048576 or 2^20")
    size.add_argument("--shape", type=common.shape, metavar="MxK", help="as for bench")
    explain.add_argument("--device", metavar="NAME", help="the GPU's name, such as 'NVIDIA H200'")
    explain.add_argument("--rows", help="default: those of --shape, if the size is its width")
    common.add_option(explain)
    explain.set_defaults(run=_explain)

    check = actions.add_parser("check", help="validate route files")
    check.add_argument("files", nargs="*", type=Path, metavar="FILE", help="beside CAKE_JIT_ROUTES")
    check.add_argument("--strict", action="store_true", help="also fail if one of yours is stale")
    check.set_defaults(run=_check)

    routes_add.configure(actions.add_parser("add", help="add a record to a route file"))


def _describe(record: Record, arch: str, evidence: Evidence) -> dict[str, Any]:
    family = evidence.table.family_of(record.form)
    return {
        "form": record.form,
        "arch": arch,
        "min_size": record.min_size,
        "max_size": None if record.max_size == MAX_SIZE else record.max_size,
        "device": record.scope.device or None,
        "min_rows": record.scope.min_rows,
        "max_rows": None if record.scope.max_rows == MAX_SIZE else record.scope.max_rows,
        "rows_multiple": record.scope.rows_multiple,
        "when": record.when,
        "params": record.params,
        "use": record.use or None,
        "hash": None if record.use else record.program(family, arch).hash,
        "evidence": evidence.status(record, arch),
        "source": record.source,
        "shared_by": record.shared_by,
    }


def _gpus(row: Mapping[str, Any]) -> str:
    return f"{row['arch']} ({row['device']})" if row["device"] else str(row["arch"])


def _sizes(row: Mapping[str, Any]) -> str:
    sizes, rows = _range(row["min_size"], row["max_size"]), _range(row["min_rows"], row["max_rows"])
    if rows != _range(0, None):
        sizes += f", rows {rows}"
    return sizes if row["rows_multiple"] == 1 else f"{sizes}, rows in {row['rows_multiple']}s"


def _range(low: int, high: int | None) -> str:
    return f"{spell_size(low)}..{'' if high is None else spell_size(high)}"


def _list(args: argparse.Namespace) -> int:
    table = current_table()
    evidence, wanted = Evidence(table), set(parse_archs(args.arch) if args.arch else ())
    if wanted - {archs.CPU}:
        wanted.add(ANY_GPU)
    rows = [
        _describe(record, arch, evidence)
        for form in table.matching(args.form or "*")
        for record in table.records(form)
        for arch in record.archs
        if not wanted or arch in wanted
    ]
    lines = [["form", "arch", "sizes", "hash", "evidence", "source", "when and params"]]
    for row in rows:
        use = {"use": row["use"]} if row["use"] else {}
        values = " ".join(assignments({**row["when"], **row["params"], **use}))
        where = row["source"].rpartition("/")[2] + (" (shared)" if row["shared_by"] else "")
        hash = row["hash"] or "-"
        lines.append([row["form"], _gpus(row), _sizes(row), hash, row["evidence"], where, values])
    common.show(args, {"records": rows}, common.table(lines))
    return 0


def _explain(args: argparse.Namespace) -> int:
    table = current_table()
    form, arch = common.one_form(table, args.form), archs.parse(args.arch)
    family = table.family_of(form)
    size = family.size_of(args.shape) if args.shape else parse_size(args.size, "--size")
    gpu = "" if args.device is None else gpu_names.parse(args.device, "--device")
    count = None if args.rows is None else parse_size(args.rows, "--rows")
    if count is None and args.shape and _shape_gives_rows(table, form):
        count = math.prod(args.shape[:-1])
    choices = family.options_of(form)
    options = choices.complete(common.read_values(args.option, choices))
    route, evidence = table.spans(form, arch, options, gpu, count).at(size), Evidence(table)
    rows, tried, is_decided = [], [], False
    for layer in table.layers(form, arch):
        for record in sorted(layer, key=lambda each: each.rank):
            verdict = _out_of_scope(record, gpu, count) or _objection(
                table, record, arch, size, options
            )
            if verdict is None:
                verdict = "an earlier one admits the call" if is_decided else "chosen"
                is_decided = True
            row = _describe(record, arch if arch in record.archs else ANY_GPU, evidence)
            rows.append({**row, "verdict": verdict})
            shared = f", for {' '.join(record.shared_by)}" if record.shared_by else ""
            tried.append(
                ["", _gpus(row), _sizes(row), verdict, row["evidence"], record.source + shared]
            )
    hash = route.program.hash if route.program else None
    other = f" of {route.form}" if hash and route.form != form else ""
    call: dict[str, Any] = {
        "form": form,
        "arch": arch,
        "device": gpu or None,
        "size": size,
        "rows": count,
    }
    with_rows = "" if count is None else f" with {count} rows"
    lines = [f"{form} on {_gpus(call)} at size {size}{with_rows} runs {hash or route.form}{other}"]
    if route.program:
        lines.append(f"  {' '.join(assignments(route.params))}")
    lines += [f"  by way of {source}" for source in route.via]
    lines += ["\nRecords, in the order that they are tried:", common.table(tried)]
    call |= {"hash": hash, "params": route.params}
    found = {"source": route.source, "served_by": route.form, "via": route.via, "records": rows}
    common.show(args, {**call, **found}, *lines)
    return 0


def _shape_gives_rows(table: Table, form: str) -> bool:
    has_multiples = any(record.scope.rows_multiple > 1 for record in table.records(form))
    return table.family_of(form).size == "last" or has_multiples


def _out_of_scope(record: Record, gpu: str, rows: int | None) -> str | None:
    if rows is not None and rows % record.scope.rows_multiple:
        return f"rows are not a multiple of {record.scope.rows_multiple}"
    if not record.scope.admits_rows(rows):
        return "no --rows is given" if rows is None else "rows are outside its bounds"
    if not record.scope.admits(gpu, rows):
        return "it is for another device" if gpu else "no --device is given"
    return None


def _objection(table: Table, record: Record, arch: str, size: int, options: Values) -> str | None:
    if not record.admits(options):
        return f"only when {' '.join(assignments(record.when))}"
    if size < record.min_size:
        return "size is below its min_size"
    if size > record.max_size:
        return "size is above its max_size"
    rule = table.broken_rule(record, arch, options)
    return f"passed over, as {rule}" if rule else None


def _check(args: argparse.Namespace) -> int:
    table = Table([*(file.absolute() for file in args.files), *user_paths()])
    table.validate()
    evidence, files = Evidence(table), table.user_files
    records = [record for form in table.forms() for record in table.user_records(form)]
    rows = [_describe(record, arch, evidence) for record in records for arch in record.archs]
    stale = []
    for row in rows:
        if row["evidence"] == STALE:
            which = f", for {row['form']}" if row["shared_by"] else ""
            stale.append(
                f"{row['source']}{which}: stale; its kernel has changed since it was measured"
            )
    advice = "; run `cake-jit tune` again" if stale else ""
    total = f"{len(rows)} valid records in {len(files)} files, {len(stale)} stale{advice}"
    common.show(args, {"files": files, "records": rows, "stale": len(stale)}, *stale, total)
    return 1 if stale and args.strict else 0
