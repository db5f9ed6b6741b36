"""`cake-jit tune`"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cake_jit.cli import common, measuring, units
from cake_jit.cli.progress import Progress
from cake_jit.errors import CakeJitError
from cake_jit.jit.choices import assignments
from cake_jit.jit.program import Program
from cake_jit.routing import editor
from cake_jit.routing.devices import target_of
from cake_jit.tuning import ledger
from cake_jit.tuning.journal import Journal, OutOfTime

if TYPE_CHECKING:
    from cake_jit.ops.workload import Shape
    from cake_jit.tuning.subject import Subject


def configure(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    common.add_route_file(parser)
    parser.add_argument(
        "--budget", type=units.parse_duration, metavar="TIME", help="stop after about this long: 5m"
    )
    parser.add_argument(
        "--all-sizes",
        action="store_true",
        help="write records that also cover the sizes between and beyond those measured",
    )
    parser.add_argument(
        "--all-options",
        action="store_true",
        help="write records that also cover every value of the options not given with --option",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    file = (args.file or editor.default_file()).absolute()
    try:
        ledger.read_existing([ledger.beside(file)])
    except ValueError as error:
        raise ValueError(f"tune keeps the measurements of {file.name} in {error}") from None
    journal = Journal(file, args.budget)
    chosen = measuring.subjects(args, editor.Draft(file).table, args.all_options)
    subjects = measuring.shapes(args, chosen, for_tuning=True)
    outcomes = []
    with Progress(len(subjects)) as progress:
        try:
            for subject, shapes in subjects.items():
                outcomes.append(_tune(subject, shapes, args, file, journal, progress))
                progress.advance()
            journal.close()
        except OutOfTime:
            pass
        except Exception:
            journal.close()  # its steps may hold what the user is about to mend
            raise
    finished = len(outcomes) == len(subjects)
    if args.json:
        common.print_json({"file": file, "finished": finished, "forms": outcomes})
        return 0
    for subject, outcome in zip(subjects, outcomes, strict=False):
        print(_text(measuring.label(subject), outcome))
    count = sum(len(outcome["records"]) for outcome in outcomes)
    print(
        f"wrote {count} records to {file}{common.hint_to_use(file)}"
        if count
        else "no record changed"
    )
    if not finished:
        print(f"out of time after {len(outcomes)} of {len(subjects)} forms; run again to resume")
    return 0


def _tune(
    subject: Subject,
    shapes: list[Shape],
    args: argparse.Namespace,
    file: Path,
    journal: Journal,
    progress: Progress,
) -> dict[str, Any]:
    from cake_jit.ops.workload import spell_shape
    from cake_jit.tuning.bench import hardware
    from cake_jit.tuning.commit import commit
    from cake_jit.tuning.tune import Tuner

    subject.require_kernel()
    shapes = list(dict.fromkeys(shapes))
    arch = target_of(subject.device).arch
    sources = Program(subject.family, subject.form, subject.device.type, subject.options, {}).hash
    key = [subject.form, subject.when, sources, hardware(subject.device), shapes, args.all_sizes]
    if journal.has(key):  # done before the interruption
        return dict(journal.step(key, dict))

    result = Tuner(subject, editor.Draft(file).table, journal, progress.say).run(shapes)
    if result.skipped and (args.shape or not result.points):
        raise CakeJitError(f"{spell_shape(result.skipped[0])} does not fit in memory")
    records, replaced, routed = commit(subject, result, arch, file, args.all_sizes)
    incumbents = {(point.size, point.incumbent) for point in result.points}
    before = {m.workload: m for m in result.measurements if (m.size, m.entrant) in incumbents}
    measuring.save(args, [m for m in before.values() if m not in routed] + routed)
    outcome = {
        "form": subject.form,
        "options": subject.options,
        "when": subject.when,
        "candidates": len(result.programs),
        "rejected": result.rejected,
        "replaced": list(map(editor.spell_record, replaced)),
        "skipped": list(map(spell_shape, result.skipped)),
        "shapes": [
            {"before_microseconds": before[m.workload].microseconds, **m.to_json()} for m in routed
        ],
        "records": [
            {"min_size": each.min_size, "max_size": each.max_size, "params": each.params}
            | {"use": each.use or None}
            for each in records
        ],
    }
    journal.note(key, outcome)
    return outcome


def _text(label: str, outcome: dict[str, Any]) -> str:
    rows = [["", "shape", "before (us)", "now (us)", "of floor", "params"]]
    for each in outcome["shapes"]:
        times = [f"{each[key]:.2f}" for key in ("before_microseconds", "microseconds")]
        use = {} if each["implementation"] == ledger.OURS else {"use": each["implementation"]}
        params = " ".join(assignments(use | each["params"]))
        rows.append(["", each["workload"], *times, f"{each['share_of_floor']:.1%}", params])
    counts = f"{outcome['candidates']} programs, {len(outcome['records'])} new records"
    lines = [f"{label}: {counts}"]
    lines += [f"  rejected {hash}: it {why}" for hash, why in outcome["rejected"].items()]
    lines += [f"  skipped {shape}: it does not fit in memory" for shape in outcome["skipped"]]
    for text in outcome["replaced"]:
        lines.append(f"  replaced, in whole or in part: {'; '.join(text.splitlines()[2:])}")
    return "\n".join([*lines, common.table(rows)])
