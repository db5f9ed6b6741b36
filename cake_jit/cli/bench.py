"""`cake-jit bench`"""

import argparse
import re
from pathlib import Path
from typing import Any

from cake_jit.cli import common, measuring
from cake_jit.errors import CakeJitError
from cake_jit.routing.table import current_table
from cake_jit.tuning import ledger
from cake_jit.tuning.ledger import Measurement

_FORM_WIDTH = 35
_ROW = "{} {:>12} {:>11} {:>7} {:>8} {:>11} {:>9} {}"
_COLUMNS = ["form", "shape", "time (us)", "spread", "GB/s", "floor (us)", "of floor", ""]


def configure(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    parser.add_argument("--rounds", type=common.positive, default=25, help="default: 25")
    parser.add_argument(
        "--against", type=Path, metavar="FILE", help="fail on a regression from this ledger"
    )
    parser.add_argument(
        "--tolerance",
        type=_percent,
        default=5,
        metavar="PERCENT",
        help="how much slower is a regression, if the earlier spread is less (default: 5)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    earlier = ledger.standings(ledger.read(args.against)) if args.against else []
    baseline = {each.record.contest: each for each in earlier}
    shapes = measuring.shapes(args, measuring.subjects(args, current_table()))
    subjects = list(shapes)

    from cake_jit.ops.workload import spell_shape
    from cake_jit.tuning import bench, timer
    from cake_jit.tuning.subject import is_out_of_memory

    width = max(_FORM_WIDTH, *(len(measuring.label(each)) for each in subjects))

    def show(label: str, *cells: str) -> None:
        if not args.json:
            print(_ROW.format(label.ljust(width), *cells).rstrip(), flush=True)

    hardware = bench.hardware(subjects[0].device)
    if not args.json:
        print(f"{hardware}: {timer.method(subjects[0].device)}")
    show(*_COLUMNS)
    results, skipped = [], []
    for subject in subjects:
        for shape in shapes[subject]:
            try:
                (result,) = bench.bench(subject, shape, args.rounds)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if args.shape:
                    raise CakeJitError(f"{spell_shape(shape)} does not fit in memory") from None
                skipped.append(
                    {
                        "operation": subject.form,
                        "options": subject.options,
                        "workload": spell_shape(shape),
                    }
                )
                show(measuring.label(subject), spell_shape(shape), "no memory", *[""] * 5)
                continue
            measuring.save(args, [result])
            standing = baseline.get(result.contest)
            old = standing.routed if standing else None
            comparison = _compare(result, old, args.tolerance / 100)
            results.append(result.to_json() | comparison)
            show(measuring.label(subject), *_cells(result, comparison))

    if args.against and not any("change" in each for each in results):
        raise CakeJitError(f"{args.against} has no measurement of these workloads on {hardware}")
    regressions = sum(each.get("regression", False) for each in results)
    if args.json:
        common.print_json({"results": results, "skipped": skipped, "regressions": regressions})
    elif args.against:
        print(f"regressions against {args.against}: {regressions}")
    return 1 if regressions else 0


def _percent(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%?", text):
        raise argparse.ArgumentTypeError(f"must be like 2.5, got {text!r}")
    return float(text.rstrip("%"))


def _compare(new: Measurement, old: Measurement | None, tolerance: float) -> dict[str, Any]:
    if old is None:
        return {}
    change = new.microseconds / old.microseconds - 1
    return {"change": change, "regression": change > max(tolerance, old.spread)}


def _cells(result: Measurement, comparison: dict[str, Any]) -> list[str]:
    verdict = " REGRESSION" if comparison.get("regression") else ""
    notes = [f"{comparison['change']:+.1%}{verdict}"] if comparison else []
    notes += [f"({result.implementation})"] if result.implementation != ledger.OURS else []
    return [
        result.workload,
        f"{result.microseconds:.2f}",
        f"{result.spread:.1%}",
        f"{result.gigabytes_per_second:.1f}",
        f"{result.floor_microseconds:.2f}",
        f"{result.share_of_floor:.1%}",
        " ".join(notes),
    ]
