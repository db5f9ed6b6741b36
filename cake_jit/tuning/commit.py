"""Writes what tuning found into a route file."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from cake_jit.errors import RouteError
from cake_jit.jit.family import Value
from cake_jit.jit.program import Program
from cake_jit.routing.editor import Draft, editing
from cake_jit.routing.record import Record
from cake_jit.tuning import cover, ledger
from cake_jit.tuning.ledger import Measurement
from cake_jit.tuning.tune import Result


def commit(
    result: Result, arch: str, file: Path, all_sizes: bool
) -> tuple[list[Record], list[Record], list[Measurement]]:
    """Returns the new records, those that they replace, and the measurements of what is routed now.

    Tuning's own records are those for this one arch with every option in `when`. It trims them
    where new ones overlap, and touches no other.
    """
    sample = next(iter(result.programs.values()))
    with editing(file) as draft:
        own = {
            index: record._replace(params=_stated(sample, record.params))
            for index, record in enumerate(draft.records())
            if (record.form, record.archs, record.when) == (sample.form, (arch,), sample.options)
        }
        new = [
            Record(sample.form, (arch,), low, high, sample.options, params, str(file))
            for low, high, hash in _choose(result, list(own.values()), all_sizes)
            for params in [_stated(sample, result.programs[hash].params)]
        ]
        if new:
            _rewrite(draft, own, new)
        spans = draft.table().spans(sample.form, arch, sample.options)
        for record, point in itertools.product(new, result.points):
            route, inside = spans.at(point.size), record.min_size <= point.size <= record.max_size
            if inside and _stated(sample, route.params) != record.params:
                raise RouteError(f"{route.source} outranks what tuning found; remove that record")
        routed = [m for m in result.measurements if m.hash == spans.at(m.size).program.hash]
        if new:
            draft.save()
        if file.exists():
            ledger.merge(ledger.beside(file), routed)
    replaced = [
        old
        for old in own.values()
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


def _rewrite(draft: Draft, own: dict[int, Record], new: list[Record]) -> None:
    form, (arch,), options = new[0].form, new[0].archs, new[0].when
    sources = {record.source for record in own.values()}
    user_layer = draft.table().layers(form, arch)[0]
    others = [each for each in user_layer if each.source not in sources and each.admits(options)]
    draft.change(own.keys(), cover.paint(list(own.values()), new, others))


def _stated(sample: Program, params: Mapping[str, Value]) -> dict[str, Value]:
    """The params that a record need state. Defaults never change once released."""
    choices = sample.family.backends[sample.backend].params.by_name
    return {
        name: params[name]
        for name in choices
        if params.get(name, choices[name].default) != choices[name].default
    }
