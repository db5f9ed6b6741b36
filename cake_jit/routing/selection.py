"""Which programs a choice of forms, options and usage records stands for."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cake_jit.errors import RouteError
from cake_jit.jit.choices import Choices, owner_of
from cake_jit.jit.family import Value
from cake_jit.jit.inventory import Item
from cake_jit.jit.program import HOST, Program, Unit, binding_of
from cake_jit.routing.table import current_table
from cake_jit.routing.usage import Use, read_uses

Forms = str | Iterable[str]
File = str | os.PathLike[str]
Records = File | Iterable[File] | None


class Need(NamedTuple):
    """A form that is taken because the op of a chosen one calls it."""

    form: str
    options: Mapping[str, Value]
    needed_by: str


Selection = Sequence[Use | Need]


def select(forms: Forms, record: Records, options: Mapping[str, Value]) -> Selection:
    """The lines of `record`, or else all forms, that match `forms`.

    The forms that their families need follow. Each of `options` is set for the forms that have it.
    """
    table = current_table()
    chosen = table.matching(forms)
    uses = [Use(form, {}) for form in chosen]
    if record is not None:
        files = [record] if isinstance(record, str | os.PathLike) else list(record)
        uses = [use for file in files for use in read_uses(Path(file), table) if use.form in chosen]
        if not uses:
            raise ValueError(f"record {', '.join(map(str, files))} names none of the chosen forms")
    if not uses:
        raise ValueError("forms must name at least one form")

    known = options_in_play(list(dict.fromkeys(use.form for use in uses)))
    for name in options:
        owner_of(name, list(known.values()))
    uses = [Use(form, {**given, **known[form].among(options)}) for form, given in uses]
    return [*uses, *_needed(uses, known, options)]


def with_needs(uses: Sequence[Use]) -> Selection:
    return [*uses, *_needed(uses, options_in_play([use.form for use in uses]), {})]


def options_in_play(forms: Sequence[str]) -> dict[str, Choices]:
    """By form, the options of these and of those that they need."""
    table = current_table()
    families = dict.fromkeys(map(table.family_of, forms))
    needed = [form for family in families for form in table.needs(family)]
    return {form: table.options_of(form) for form in [*forms, *needed]}


def _needed(
    uses: Sequence[Use], known: Mapping[str, Choices], options: Mapping[str, Value]
) -> list[Need]:
    """An op passes its options on, so it cannot call a form that refuses one of their values."""
    table, found = current_table(), []
    families = dict.fromkeys(table.family_of(use.form) for use in uses)
    needs = {family: table.needs(family) for family in families}
    for form, given in uses:
        passed = {**known[form].defaults, **given}
        for other in needs[table.family_of(form)]:
            if known[other].admitted(passed) == known[other].among(passed):
                found.append(Need(other, known[other].among({**options, **passed}), form))
    return found


def served(uses: Selection, arch: str) -> Selection:
    """A form may have no routes for a backend. That is an error only if no chosen one is left."""
    table = current_table()
    left = [use for use in uses if table.serves(use.form, arch)]
    chosen = {use.form for use in left if isinstance(use, Use)}
    return [use for use in left if isinstance(use, Use) or use.needed_by in chosen] or uses


def programs_of(uses: Selection, arch: str, gpu: str | None = None) -> list[Program]:
    """The program of every route that has one, for the GPU of this name or else for any."""
    table = current_table()
    found = (table.programs(use.form, arch, use.options, gpu) for use in served(uses, arch))
    return list({program.hash: program for each in found for program in each}.values())


def units_of(uses: Selection, names: Iterable[str], gpu: str | None = None) -> list[Unit]:
    programs = [(arch, program) for arch in names for program in programs_of(uses, arch, gpu)]
    return list(dict.fromkeys(unit for arch, program in programs for unit in program.units(arch)))


def is_routed(item: Item) -> bool:
    """Whether today's table leads some call, on any GPU, to a cache entry."""
    table, manifest = current_table(), item.manifest or {}
    if item.arch == HOST:
        return any(binding_of(family).hash == item.hash for family in table.families())
    form, programs = manifest["name"], []
    with contextlib.suppress(ValueError, RouteError):  # its form or an option is no more
        for case in table.cases(form, item.arch).every():
            with contextlib.suppress(RouteError):  # another case may still have its records
                programs += table.spans_in(case, form, item.arch, manifest["options"]).programs
    return any(program.hash == item.hash for program in programs)
