"""`cake-jit bench`"""

from __future__ import annotations

import argparse
import re
import statistics
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cake_jit.cli import common, measuring
from cake_jit.errors import CakeJitError, unknown
from cake_jit.routing.table import current_table
from cake_jit.settings import log
from cake_jit.tuning import ledger
from cake_jit.tuning.ledger import Measurement

if TYPE_CHECKING:
    from cake_jit.ops.workload import Shape
    from cake_jit.tuning.op_bench import OpSubject
    from cake_jit.tuning.subject import Subject

_FORM_WIDTH = 35
_ROW = "{} {:>12} {:>11} {:>7} {:>8} {:>11} {:>9} {}"
_COLUMNS = ["form", "shape", "time (us)", "spread", "GB/s", "floor (us)", "of floor", ""]
_WORST = (
    "{}: at worst {share_of_floor:.1%} of the floor, at {workload}; "
    "the median of {shapes} shapes is {median_share_of_floor:.1%}"
)


def configure(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    for flag, metavar, help in [
        ("--op", "GLOB", "public ops to time with all their launches, such as '*norm*'"),
        ("--family", "NAME", "take all its forms and ops"),
        ("--peer", "GLOB", "peers to time in the same run, such as Liger or '*'"),
    ]:
        help += "; may be repeated"
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)
    parser.add_argument(
        "--held-out",
        nargs="?",
        const=1,
        type=common.positive,
        metavar="MULTIPLE",
        help="time drawn shapes that tune never sees, and show each form's worst; "
        "their token counts are any, or multiples of this",
    )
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
    earlier = ledger.read(args.against) if args.against else []
    standings = ledger.standings(earlier, current_table().defaults())
    baseline = {each.record.contest: each for each in standings}
    shapes = _held_out(args) if args.held_out else measuring.shapes(args, _subjects(args))
    subjects = list(shapes)

    from cake_jit.ops.workload import spell_shape
    from cake_jit.tuning import bench, timer
    from cake_jit.tuning.peers import Peers
    from cake_jit.tuning.subject import Subject, is_out_of_memory

    width = max(_FORM_WIDTH, *(len(measuring.label(each)) for each in subjects))

    def show(label: str, *cells: str) -> None:
        if not args.json:
            print(_ROW.format(label.ljust(width), *cells).rstrip(), flush=True)

    hardware = bench.hardware(subjects[0].device)
    if not args.json:
        print(f"{hardware}: {timer.method(subjects[0].device)}")
    show(*_COLUMNS)
    results, skipped, peers = [], [], Peers(args.peer)
    measured: dict[str, list[Measurement]] = {}  # ours, by label
    for subject, shape in [(each, shape) for each in subjects for shape in shapes[each]]:
        label, workload = measuring.label(subject), spell_shape(shape)
        try:
            if isinstance(subject, Subject):
                *theirs, ours = bench.bench(subject, shape, args.rounds, peers)
            else:
                *theirs, ours = subject.bench(shape, args.rounds, peers)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if args.shape:
                raise CakeJitError(f"{workload} does not fit in memory") from None
            skipped.append(
                {"operation": subject.operation, "options": subject.options, "workload": workload}
            )
            show(label, workload, "no memory", *[""] * 5)
            continue
        measuring.save(args, [*theirs, ours])
        measured.setdefault(label, []).append(ours)
        standing = baseline.get(ours.contest)
        comparison = _compare(ours, standing.routed if standing else None, args.tolerance / 100)
        results += [ours.to_json() | comparison, *(each.to_json() for each in theirs)]
        show(label, *_cells(ours, comparison))
        for each in theirs:
            show("", *_cells(each, {}))

    for glob in sorted(peers.unmatched):
        log.warning("none of these workloads has a peer that matches %r", glob)
    if args.against and not any("change" in each for each in results):
        raise CakeJitError(f"{args.against} has no measurement of these workloads on {hardware}")
    regressions = sum(each.get("regression", False) for each in results)
    worst = {label: _worst(each) for label, each in measured.items()} if args.held_out else {}
    if args.json:
        outcome = {"results": results, "skipped": skipped, "regressions": regressions}
        outcome |= {"worst": list(worst.values())} if args.held_out else {}
        common.print_json(outcome | {"peers_left_out": peers.left_out})
    else:
        for label, figures in worst.items():
            print(_WORST.format(label, **figures))
        if args.against:
            print(f"regressions against {args.against}: {regressions}")
    return 1 if regressions else 0


def _held_out(args: argparse.Namespace) -> dict[Subject | OpSubject, list[Shape]]:
    if args.shape or args.op:
        raise ValueError("--held-out draws the shapes of forms, so it takes no --shape or --op")

    from cake_jit.ops.shapes import Draw
    from cake_jit.tuning.subject import Subject

    draw = Draw(held_out=True, multiple=args.held_out)
    drawn = {each: each.drawn_shapes(draw) for each in _subjects(args) if isinstance(each, Subject)}
    if not any(drawn.values()):
        which = f" with a multiple of {draw.multiple} tokens" if draw.multiple > 1 else ""
        raise ValueError(f"none of the chosen forms has `drawn_shapes`{which}")
    return {subject: shapes for subject, shapes in drawn.items() if shapes}


def _worst(measurements: list[Measurement]) -> dict[str, Any]:
    shares = [each.share_of_floor or 0 for each in measurements]
    worst = measurements[shares.index(min(shares))]
    return {
        "operation": worst.operation,
        "options": worst.options,
        "workload": worst.workload,
        "share_of_floor": round(min(shares), 4),
        "median_share_of_floor": round(statistics.median(shares), 4),
        "shapes": len(shares),
    }


def _subjects(args: argparse.Namespace) -> list[Subject | OpSubject]:
    """With no choice of forms, ops or families, they are all the forms."""
    table = current_table()
    families = {family.name: family for family in map(table.family_of, table.forms())}
    for name in set(args.family) - families.keys():
        raise ValueError(unknown("family", name, families))
    args.form = [*(args.form or []), *(f"{name}.*" for name in args.family)]
    if args.op and args.option and not args.form:
        raise ValueError("--option is for forms; an op is timed with each of its own options")
    forms = measuring.subjects(args, table) if args.form or not args.op else []
    if not (args.op or args.family):
        return [*forms]

    from cake_jit.tuning.op_bench import OpSubject
    from cake_jit.tuning.subject import benchmarks_of

    found = [(name, each) for name, family in families.items() for each in benchmarks_of(family)]
    names = dict.fromkeys(each.op.__name__ for _, each in found)
    for glob in args.op:
        if not any(fnmatchcase(name, glob) for name in names):
            raise ValueError(unknown("op", glob, names))
    ops = [
        OpSubject(each, pass_, measuring.device_of(args))
        for family, each in found
        if family in args.family or any(fnmatchcase(each.op.__name__, glob) for glob in args.op)
        for pass_ in each.passes
    ]
    return [*forms, *ops]


def _percent(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%?", text):
        raise argparse.ArgumentTypeError(f"must be like 2.5, got {text!r}")
    return float(text.rstrip("%"))


def _compare(new: Measurement, old: Measurement | None, tolerance: float) -> dict[str, Any]:
    if old is None:
        return {}
    change = new.microseconds / old.microseconds - 1
    return {"change": change, "regression": change > max(tolerance, old.spread or 0)}


def _cells(result: Measurement, comparison: dict[str, Any]) -> list[str]:
    verdict = " REGRESSION" if comparison.get("regression") else ""
    notes = [f"{comparison['change']:+.1%}{verdict}"] if comparison else []
    notes += [f"({result.implementation})"] if result.implementation != ledger.OURS else []
    figures = result.figures()
    notes += [figures[name] for name in ("speedup", "tflops") if figures[name]]
    notes += [f"{name} {figures[name]}" for name in ("peak", "held") if figures[name]]
    columns = [figures[name] for name in ("time", "spread", "bandwidth", "floor", "share")]
    return [result.workload, *columns, " ".join(notes)]
