"""Which programs a choice of forms, options and usage records stands for."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Value, owner_of
from cake_jit.jit.inventory import Item
from cake_jit.jit.program import HOST, Program, Unit, binding_of
from cake_jit.routing.table import current_table
from cake_jit.routing.usage import Use, read_uses

Forms = str | Iterable[str]
File = str | os.PathLike[str]
Records = File | Iterable[File] | None


def select(forms: Forms, record: Records, options: Mapping[str, Value]) -> list[Use]:
    """The lines of `record`, or else all forms, that match `forms`.

    Each of `options` is set for the forms that have it.
    """
    table = current_table()
    chosen = table.matching(forms)
    uses = [Use(form, {}) for form in chosen]
    if record is not None:
        files = [
            Path(each) for each in ([record] if isinstance(record, str | os.PathLike) else record)
        ]
        uses = [use for file in files for use in read_uses(file, table) if use.form in chosen]
        if not uses:
            raise ValueError(f"record {', '.join(map(str, files))} names none of the chosen forms")
    if not uses:
        raise ValueError("forms must name at least one form")

    known = {use.form: table.family_of(use.form).options_of(use.form) for use in uses}
    for name in options:
        owner_of(name, list(known.values()))
    return [Use(form, {**given, **known[form].among(options)}) for form, given in uses]


def programs_of(uses: Sequence[Use], arch: str) -> list[Program]:
    """The program of every size route."""
    table = current_table()
    # A family may have no kernel for a backend. That is an error only if nothing else is left.
    uses = [
        use for use in uses if archs.backend(arch) in table.family_of(use.form).backends
    ] or uses
    routes = (route for form, options in uses for route in table.spans(form, arch, options).routes)
    return list({route.program.hash: route.program for route in routes}.values())


def units_of(uses: Sequence[Use], names: Iterable[str]) -> list[Unit]:
    programs = [(arch, program) for arch in names for program in programs_of(uses, arch)]
    return list(dict.fromkeys(unit for arch, program in programs for unit in program.units(arch)))


def is_routed(item: Item) -> bool:
    """Whether some size of today's table leads to a cache entry."""
    table, manifest = current_table(), item.manifest or {}
    if item.arch == HOST:
        families = {table.family_of(form) for form in table.forms()}
        return any(binding_of(family).hash == item.hash for family in families)
    try:
        routes = table.spans(manifest["name"], item.arch, manifest["options"]).routes
    except (ValueError, RouteError):  # its form, an option or its records are no more
        return False
    return any(route.program.hash == item.hash for route in routes)
