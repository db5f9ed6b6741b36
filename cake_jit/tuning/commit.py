"""Writes what tuning found into a route file."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cake_jit.errors import RouteError
from cake_jit.jit.choices import assignments
from cake_jit.jit.family import Values
from cake_jit.ops.shapes import octave_of
from cake_jit.routing.editor import Draft, editing
from cake_jit.routing.record import Implementation, Record, Scope
from cake_jit.routing.route_file import is_shipped
from cake_jit.settings import log
from cake_jit.tuning import bench, cover, ledger
from cake_jit.tuning.race import name_of
from cake_jit.tuning.subject import Subject
from cake_jit.tuning.tune import Trial, Tuner

_OUTRANK = "the new records of %s outrank those for %s at some sizes; tune those again"


class Change(NamedTuple):
    new: list[Record]
    replaced: list[Record]
    routed: list[ledger.Measurement | None]  # for each trial, of what is routed now


def common_when(subjects: Sequence[Subject]) -> Values:
    """The options on which all agree. A form that lacks one has its default."""
    defaults = subjects[0].family.options.defaults
    return {
        name: value
        for subject in subjects
        for name, value in subject.when.items()
        if all(other.options.get(name, defaults[name]) == value for other in subjects)
    }


def commit(
    tuner: Tuner, points: list[cover.Point], scope: Scope, file: Path, all_sizes: bool
) -> Change:
    """Trims tuning's own records where new ones overlap them, and touches no other."""
    trials, arch = tuner.trials, tuner.target.arch
    subjects = list(dict.fromkeys(trial.subject for trial in trials))
    forms, when = tuple(dict.fromkeys(each.form for each in subjects)), common_when(subjects)
    with editing(file) as draft:
        own = _own_records(draft, subjects[0], forms, arch, when, scope)
        shared_by = forms if len(forms) > 1 else ()
        if own:
            shared_by = own[0].shared_by  # which may be a glob
        # Where a device's or decode's record would gain nothing, the general one is left to serve.
        fills = all_sizes and scope == Scope() and not tuner.by_octave
        changing = [
            point.beaten or (fills and not any(r.overlaps(point.size, point.size) for r in own))
            for point in points
        ]
        choices = _choose(points, changing, tuner.by_octave, all_sizes)
        new = [
            Record(forms[0], (arch,), low, high, when, dict(params), "", 0, shared_by, use, scope)
            for low, high, (use, params) in choices
        ]
        neighbours = _neighbours(draft, subjects, arch, own, when, scope)
        written = cover.overlay(own, new, neighbours) if new else []
        others = list(itertools.chain(*neighbours))
        by_rank = {each.rank: each for each in others}
        for record in written:
            if record.rank in by_rank:
                raise _outranked(by_rank[record.rank], record.min_size)
        if new:
            draft.change({each.number for each in own}, written)
        routed = [_check_route(draft, trial, new, others) for trial in trials]
        if new:
            draft.save()
            _warn_of_outranked(written, own, new, neighbours)
            _warn_of_shadowed(draft, new, forms, arch)
        if file.exists():
            store = ledger.merge if is_shipped(file) else ledger.append
            store(ledger.beside(file), [each for each in routed if each])
    replaced = [old for old in own if any(old.overlaps(r.min_size, r.max_size) for r in new)]
    return Change(new, replaced, routed)


def _own_records(
    draft: Draft, subject: Subject, forms: Sequence[str], arch: str, when: Values, scope: Scope
) -> list[Record]:
    """Those for exactly these forms, arch, `when` and scope, without default params."""
    own, params = [], subject.family.params_of(subject.device.type)
    for _, group in itertools.groupby(draft.records, lambda each: each.number):
        first, *rest = group
        if first.shared_by and len(forms) == 1:
            continue
        its_forms = {each.form for each in (first, *rest)}
        if (its_forms, first.archs, first.when, first.scope) == (set(forms), (arch,), when, scope):
            own.append(first._replace(params=params.changed(first.params)))
    return own


def _choose(
    points: list[cover.Point], changing: list[bool], by_octave: bool, all_sizes: bool
) -> list[cover.Choice]:
    choices, sizes = cover.cover(points, changing), [point.size for point in points]
    if by_octave:
        choices = [each._replace(min_size=octave_of(each.min_size)[0]) for each in choices]
        sizes = sorted({end for size in sizes for end in octave_of(size)})
    return cover.widen(choices, sizes) if all_sizes else choices


def _neighbours(
    draft: Draft, subjects: list[Subject], arch: str, own: list[Record], when: Values, scope: Scope
) -> cover.Neighbours:
    """The rest of the file's layer, in this scope, that could serve a call of tuning's records."""
    table, own_sources = draft.table, {each.source for each in own}
    by_source = defaultdict(list)
    for subject in subjects:
        for record in draft.layer(subject.form, arch):
            if record.source not in own_sources and record.scope == scope and record.admits(when):
                by_source[record.source].append((record, subject.options))
    found = cover.Neighbours([], [], [])
    for calls in by_source.values():
        serving = [r for r, o in calls if r.admits(o) and not table.broken_rule(r, arch, o)]
        is_narrower = any(options.keys() & r.when.keys() - when.keys() for r, options in calls)
        if len(serving) == len(subjects) and not is_narrower:
            found.general.append(serving[0])
        elif serving:
            found.rivals.append(serving[0])
        else:
            found.bystanders.append(calls[0][0])
    return found


def _check_route(
    draft: Draft, trial: Trial, new: list[Record], others: list[Record]
) -> ledger.Measurement | None:
    """A new record must win the trial's size. Returns the measurement of what does."""
    form, size = trial.subject.form, trial.size
    route = bench.routed(draft.table, trial.subject, size, trial.rows)
    use, params = Implementation.of(route.program, form)
    if any(r.overlaps(size, size) and (r.use, r.params) != (use, dict(params)) for r in new):
        starting = [each for each in others if each.min_size == size]
        winning = [each for each in draft.table.records(form) if each.source == route.source]
        raise _outranked((starting or winning)[0], size)
    return trial.measurements.get(name_of(route.program))


def _outranked(record: Record, size: int) -> RouteError:
    fix = "take that form out of the record" if record.shared_by else "remove that record"
    return RouteError(
        f"{record.source} outranks what tuning found for {record.form} at size {size}; "
        f"{fix}{', or change its min_size' if record.min_size == size else ''}"
    )


def _warn_of_outranked(
    written: list[Record], own: list[Record], new: list[Record], neighbours: cover.Neighbours
) -> None:
    """A higher `min_size` also outranks narrower records where they were not measured."""
    fresh = {each.min_size for each in written} - {each.min_size for each in own}
    unmeasured = {size for size in fresh if not any(each.overlaps(size, size) for each in new)}
    for records, sizes in (neighbours.bystanders, fresh), (neighbours.rivals, unmeasured):
        by_call = defaultdict(list)
        for record in records:
            by_call[record.form, " ".join(assignments(record.when))].append(record)
        for (form, when), group in sorted(by_call.items()):
            starts = sorted(sizes - {each.min_size for each in group})
            if any(
                bisect.bisect(starts, r.min_size) < bisect.bisect(starts, r.max_size) for r in group
            ):
                log.warning(_OUTRANK, form, when or "that form")


def _warn_of_shadowed(draft: Draft, new: list[Record], forms: Sequence[str], arch: str) -> None:
    """A record for a device or some rows outranks a general one, however narrow its `when`."""
    scope, when = new[0].scope, new[0].when
    shadowed = {
        (form, " ".join(assignments(record.when)))
        for form in forms
        for record in draft.layer(form, arch)
        if record.scope.rank > scope.rank and record.scope.device in ("", scope.device)
        if record.admits(when) and record.when.keys() - when.keys()
        if any(record.overlaps(each.min_size, each.max_size) for each in new)
    }
    for form, options in sorted(shadowed):
        log.warning(_OUTRANK, form, options)
