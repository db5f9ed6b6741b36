"""`cake-jit tune`"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from cake_jit.cli import common, measuring, units
from cake_jit.cli.progress import Progress
from cake_jit.errors import CakeJitError
from cake_jit.jit.choices import assignments
from cake_jit.jit.program import Program
from cake_jit.routing import editor, gpu_names
from cake_jit.routing.devices import gpu_name, target_of
from cake_jit.routing.record import MAX_SIZE, Scope
from cake_jit.tuning import ledger
from cake_jit.tuning.journal import Journal, OutOfTime

if TYPE_CHECKING:
    from cake_jit.ops.workload import Shape
    from cake_jit.tuning.scopes import Shapes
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
    parser.add_argument(
        "--shared",
        action="store_true",
        help="write one set of records for all the chosen forms and options of a family",
    )
    parser.add_argument(
        "--for-device",
        nargs="?",
        const=True,
        metavar="NAME",
        help="write records for this GPU's model alone, or for a word or glob that matches its "
        "name (default: for its architecture, unless its model has records)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    file = (args.file or editor.default_file()).absolute()
    try:
        ledger.read_existing([ledger.beside(file)])
    except ValueError as error:
        raise ValueError(f"tune keeps the measurements of {file.name} in {error}") from None
    journal = Journal(file, args.budget)
    draft = editor.Draft(file)
    chosen = measuring.subjects(args, draft.table, args.all_options)
    device = _device(args)
    groups: dict[object, dict[Subject, list[Shape]]] = {}
    for subject, shapes in measuring.shapes(args, chosen, for_tuning=True).items():
        groups.setdefault(subject.family if args.shared else subject, {})[subject] = shapes

    from cake_jit.tuning.scopes import split

    outcomes, lines, done = [], [], 0
    with Progress(len(groups)) as progress:
        try:
            for group in groups.values():
                for scope, part in split(group, draft, device).items():
                    outcomes.append(_tune(part, scope, args, draft, journal, progress))
                    lines.append(_text(part, scope, outcomes[-1]))
                done += 1
                progress.advance()
            journal.close()
        except OutOfTime:
            pass
        except Exception:
            journal.close()  # its steps may hold what the user is about to mend
            raise
    finished = done == len(groups)
    count = sum(len(outcome["records"]) for outcome in outcomes)
    wrote = f"wrote {count} records to {file}{common.hint_to_use(file)}"
    lines.append(wrote if count else "no record changed")
    if not finished:
        lines.append(f"out of time after {done} of {len(groups)} forms; run again to resume")
    common.show(args, {"file": file, "finished": finished, "forms": outcomes}, *lines)
    return 0


def _device(args: argparse.Namespace) -> str | None:
    if args.for_device is None:
        return None
    gpu = gpu_name(target_of(measuring.device_of(args)))
    if not gpu:
        raise ValueError("--for-device names a GPU model, but this run is on the CPU")
    if args.for_device is True:
        return gpu_names.model_of(gpu)
    pattern = gpu_names.parse(args.for_device, "--for-device")
    if not gpu_names.matches(pattern, gpu):
        raise ValueError(f"--for-device must match this GPU's name, {gpu!r}, got {pattern!r}")
    return pattern


def _tune(
    group: Shapes,
    scope: Scope,
    args: argparse.Namespace,
    former: editor.Draft,
    journal: Journal,
    progress: Progress,
) -> dict[str, Any]:
    from cake_jit.ops.workload import spell_shape
    from cake_jit.tuning.bench import hardware
    from cake_jit.tuning.commit import commit, common_when
    from cake_jit.tuning.race import name_of
    from cake_jit.tuning.tune import Tuner

    first, file = next(iter(group)), former.path
    first.require_kernel()
    key: list[object] = [hardware(first.device), args.all_sizes, scope]
    for subject, shapes in group.items():
        sources = Program(first.family, subject.form, first.device.type, subject.options, {}).hash
        key += [subject.form, subject.when, sources, shapes]
    if journal.has(key):  # done before the interruption
        return dict(journal.step(key, dict))

    by_octave = not args.shape and any(subject.tunes_on_a_draw for subject in group)
    table, target = editor.Draft(file).table, target_of(first.device)
    tuner = Tuner(table, former.table, target, journal, progress.say, by_octave)
    points = tuner.run(group)
    if tuner.skipped and (args.shape or not points):
        raise CakeJitError(f"{spell_shape(tuner.skipped[0])} does not fit in memory")
    if not points:
        raise ValueError("the chosen forms have no size in common; give one with --shape")
    new, replaced, routed = commit(tuner, points, scope, file, args.all_sizes)
    before = [trial.measurements[name_of(trial.routed)] for trial in tuner.trials]
    pairs = [(old, now) for old, now in zip(before, routed, strict=True) if now]
    measuring.save(args, [old for old, now in pairs if old != now] + [now for _, now in pairs])
    forms = list(dict.fromkeys(subject.form for subject in group))
    outcome = {
        "form": forms if len(forms) > 1 else forms[0],
        "options": first.options,
        "when": common_when(list(group)),
        "device": scope.device or None,
        "max_rows": None if scope.max_rows == MAX_SIZE else scope.max_rows,
        "rows_multiple": scope.rows_multiple,
        "candidates": len({name_of(p) for t in tuner.trials for p in t.candidates.values()}),
        "rejected": tuner.rejected,
        "replaced": list(map(editor.spell_record, replaced)),
        "skipped": list(map(spell_shape, tuner.skipped)),
        "shapes": [{"before_microseconds": a.microseconds, **b.to_json()} for a, b in pairs],
        "records": [
            {
                "min_size": r.min_size,
                "max_size": r.max_size,
                "params": r.params,
                "use": r.use or None,
            }
            for r in new
        ],
    }
    journal.note(key, outcome)
    return outcome


def _text(group: Shapes, scope: Scope, outcome: dict[str, Any]) -> str:
    rows = [["", "shape", "before (us)", "now (us)", "of floor", "params"]]
    for each in outcome["shapes"]:
        times = [f"{each[key]:.2f}" for key in ("before_microseconds", "microseconds")]
        use = {} if each["implementation"] == ledger.OURS else {"use": each["implementation"]}
        params = " ".join(assignments(use | each["params"]))
        changed = next(iter(group)).family.options.changed(each["options"])
        which = " ".join([each["operation"], *assignments(changed)]) if len(group) > 1 else ""
        rows.append([which, each["workload"], *times, f"{each['share_of_floor']:.1%}", params])
    counts = f"{outcome['candidates']} programs, {len(outcome['records'])} new records"
    title = ", ".join([*map(measuring.label, group), *assignments(scope.stated)])
    lines = [f"{title}: {counts}"]
    lines += [f"  rejected {hash}: it {why}" for hash, why in outcome["rejected"].items()]
    lines += [f"  skipped {shape}: it does not fit in memory" for shape in outcome["skipped"]]
    for text in outcome["replaced"]:
        lines.append(f"  replaced, in whole or in part: {'; '.join(text.splitlines()[2:])}")
    return "\n".join([*lines, common.table(rows)])
