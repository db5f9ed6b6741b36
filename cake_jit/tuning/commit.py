"""Writes what tuning found into a route file."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from cake_jit.errors import RouteError
from cake_jit.jit.choices import assignments
from cake_jit.jit.family import Value
from cake_jit.routing.editor import Draft, editing
from cake_jit.routing.record import TORCH, Record
from cake_jit.routing.route_file import is_shipped
from cake_jit.routing.table import Route
from cake_jit.settings import log
from cake_jit.tuning import cover, ledger
from cake_jit.tuning.ledger import Measurement
from cake_jit.tuning.race import Entrant, name_of
from cake_jit.tuning.subject import Subject
from cake_jit.tuning.tune import Result


def commit(
    subject: Subject, result: Result, arch: str, file: Path, all_sizes: bool
) -> tuple[list[Record], list[Record], list[Measurement]]:
    """Returns the new records, those that they replace, and the measurements of what is routed now.

    Tuning's own records are those for this one form and arch with the subject's `when`. It trims
    them where new ones overlap, and touches no other.
    """
    form = subject.form
    with editing(file) as draft:
        own = [
            record._replace(params=_stated(subject, record.params))
            for record in draft.records
            if (record.form, record.archs, record.when) == (form, (arch,), subject.when)
            and not record.shared_by
        ]
        new = [
            Record(form, (arch,), low, high, subject.when, params, str(file), use=use)
            for low, high, hash in _choose(result, own, all_sizes)
            for params, use in [_way(subject, result.programs[hash])]
        ]
        for record in new:
            if not record.use and (reason := subject.flaw(record.params)):
                raise RouteError(
                    f"the best params of {form} do not suit all options: {reason}; "
                    "give that option with --option"
                )
        others = _others(draft, own, subject, arch)
        written = _rewrite(draft, own, new, others, subject) if new else []
        spans = draft.table.spans(form, arch, subject.options)
        for record, point in itertools.product(new, result.points):
            route, inside = spans.at(point.size), record.min_size <= point.size <= record.max_size
            if inside and _way(subject, route.program) != record.way:
                raise _outranked(_obstacle(draft, others, form, route, point.size), point.size)
        routed = [m for m in result.measurements if m.entrant == name_of(spans.at(m.size).program)]
        if new:
            draft.save()
            _warn_of_outranked(written, own, others, subject)
        if file.exists():
            (ledger.merge if is_shipped(file) else ledger.append)(ledger.beside(file), routed)
    replaced = [
        old
        for old in own
        if any(old.min_size <= each.max_size and each.min_size <= old.max_size for each in new)
    ]
    return new, replaced, routed


def _choose(result: Result, own: list[Record], all_sizes: bool) -> list[cover.Choice]:
    sizes = [point.size for point in result.points]
    if not all_sizes:
        return cover.cover(result.points, result.beaten)
    lacking = [not any(each.min_size <= size <= each.max_size for each in own) for size in sizes]
    changing = list(map(max, result.beaten, lacking))
    return cover.widen(cover.cover(result.points, changing), sizes)


def _others(draft: Draft, own: list[Record], subject: Subject, arch: str) -> list[Record]:
    """The rest of the file's layer that could serve a call of tuning's records."""
    layers, sources = draft.table.layers(subject.form, arch), {each.source for each in own}
    layer = layers[len(layers) // 2 if is_shipped(draft.path) else 0]
    return [each for each in layer if each.source not in sources and each.admits(subject.when)]


def _rewrite(
    draft: Draft, own: list[Record], new: list[Record], others: list[Record], subject: Subject
) -> list[Record]:
    free = subject.options.keys() - subject.when.keys()
    narrower = [each for each in others if free & each.when.keys()]
    records = cover.paint(
        own,
        new,
        [each for each in others if not free & each.when.keys()],
        rivals=[each for each in narrower if each.admits(subject.options)],
        bystanders=[each for each in narrower if not each.admits(subject.options)],
    )
    by_rank = {(each.min_size, bool(each.when)): each for each in reversed(others)}
    for record in records:
        if other := by_rank.get((record.min_size, bool(record.when))):
            raise _outranked(other, other.min_size)
    draft.change({each.number for each in own}, records)
    return records


def _obstacle(draft: Draft, others: list[Record], form: str, route: Route, size: int) -> Record:
    """The record that keeps `size` from tuning's, with its number in the file as it is saved."""
    winner = next(r for r in draft.table.records(form) if r.source == route.source)
    starting = [each for each in others if each.min_size == size]
    same = [r for r in others if r._replace(source=winner.source, number=winner.number) == winner]
    return (
        [*same, *starting, winner][0] if route.min_size == size else [*starting, *same, winner][0]
    )


def _outranked(record: Record, size: int) -> RouteError:
    fix = "take that form out of the record" if record.shared_by else "remove that record"
    return RouteError(
        f"{record.source} outranks what tuning found for {record.form} at size {size}; "
        f"{fix}{', or change its min_size' if record.min_size == size else ''}"
    )


def _warn_of_outranked(
    written: list[Record], own: list[Record], others: list[Record], subject: Subject
) -> None:
    """A higher `min_size` also outranks the records of options that were not measured."""
    fresh = {each.min_size for each in written} - {each.min_size for each in own}
    by_when = defaultdict(list)
    for other in others:
        if not other.admits(subject.options):
            by_when[frozenset(other.when.items())].append(other)
    lost = set()
    for records in by_when.values():
        starts = sorted(fresh - {each.min_size for each in records})
        for other in records:
            if bisect.bisect(starts, other.min_size) < bisect.bisect(starts, other.max_size):
                lost.add(" ".join(assignments(other.when)))
    for when in sorted(lost):
        log.warning(
            "the new records of %s outrank those for %s at some sizes; tune those options again",
            subject.form,
            when,
        )


def _way(subject: Subject, entrant: Entrant) -> tuple[Mapping[str, Value], str]:
    """The `params` and the `use` of a record that leads to an entrant."""
    if entrant and entrant.form == subject.form:
        return _stated(subject, entrant.params), ""
    return {}, entrant.form if entrant else TORCH


def _stated(subject: Subject, params: Mapping[str, Value]) -> dict[str, Value]:
    """The params that a record need state. Defaults never change once released."""
    return subject.family.backends[subject.device.type].params.changed(params)
