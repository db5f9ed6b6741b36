"""Finds, reads and checks the TOML files that hold route records."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cake_jit import settings, textfile
from cake_jit.errors import RouteError, located, os_errors_as
from cake_jit.jit import arch as archs
from cake_jit.jit.choices import Choices, Value, owner_of
from cake_jit.jit.family import Family, is_glob
from cake_jit.routing import gpu_names
from cake_jit.routing.catalog import Catalog
from cake_jit.routing.record import (
    MAX_SIZE,
    TORCH,
    Record,
    Scope,
    parse_archs,
    parse_multiple,
    parse_size,
)
from cake_jit.textfile import expect_keys, expect_patterns, expect_table

FORMAT_VERSION = 2  # which adds the keys of a `Scope`


class RouteFile:
    """Its records are read in a second step, since they may need another file's family."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        """`text` stands in for the file's contents."""
        with located(path):
            text = textfile.read_text(path) if text is None else text
            document = textfile.parse_toml(text, FORMAT_VERSION)
            expect_keys(document, ["version"], ["route", "templates"])
            tables, folders = document.get("route", []), document.get("templates", [])
            if not isinstance(tables, list):
                raise ValueError("each record must begin with [[route]], in double brackets")
            folders = folders if isinstance(folders, list) else [folders]
            if not all(isinstance(folder, str) for folder in folders):
                raise ValueError("templates must be a folder's path, or a list of them")
        self.path, self._tables = path, tables
        self.templates = [path.parent / os.path.expanduser(each) for each in folders]

    def records(self, catalog: Catalog, check_rules: bool = True) -> list[Record]:
        records = []
        for number, table in enumerate(self._tables, 1):
            source = f"{self.path}, record {number}"
            with located(source):
                for record in _parse(expect_table(table, "a record"), source, number, catalog):
                    if check_rules and not record.use:
                        _check_rules(record, catalog.family_of(record.form))
                    records.append(record)
        return records


def user_paths() -> list[Path]:
    return settings.split_paths(settings.variable("CAKE_JIT_ROUTES"))


def files_in(paths: Sequence[Path]) -> list[Path]:
    files: dict[str, Path] = {}  # by real path, so that one named twice is read once
    for path in paths:
        with os_errors_as(RouteError, f"{path}: cannot be read"):
            members = sorted(filter(is_route_file, path.iterdir())) if path.is_dir() else [path]
        for file in members:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def is_route_file(file: Path) -> bool:
    """Whether a folder of route files stands for it."""
    return file.suffix.lower() == ".toml" and file.name[0] != "." and file.name != "family.toml"


def is_shipped(file: Path) -> bool:
    return Path(os.path.realpath(file)).parent == Path(os.path.realpath(settings.ROUTES))


def _parse(table: dict[str, Any], source: str, number: int, catalog: Catalog) -> list[Record]:
    optional = ["params", "use", "min_size", "max_size", "when", *Scope._fields]
    expect_keys(table, ["form", "arch"], optional)
    if "params" in table and "use" in table:
        raise ValueError("has both `params` and `use`; remove one")
    if "params" not in table and "use" not in table:
        raise ValueError("`params` is missing, or `use` in its place")
    patterns = expect_patterns(table["form"], "form")
    shared_by = tuple(patterns) if isinstance(table["form"], list) or is_glob(patterns[0]) else ()
    family, choices = _read_forms(patterns, catalog)
    names = parse_archs(table["arch"])
    use, params = "", expect_table(table.get("params", {}), "params")
    if "use" in table:
        use = _read_use(table["use"], family, catalog)
    else:
        for backend in set(map(archs.backend, names)):
            params = _read_values(params, family.params_of(backend))
    when = expect_table(table.get("when", {}), "when")
    for name in when:
        owner_of(name, choices)
    when = _read_values(when, family.options)
    sizes = _read_bounds(table, "min_size", "max_size")
    rows = _read_bounds(table, "min_rows", "max_rows")
    multiple = parse_multiple(table.get("rows_multiple", 1), "rows_multiple")
    scope = Scope(_read_device(table, names), *rows, multiple)
    changed = family.options.changed(when).keys()  # no call of a form that lacks one is admitted
    forms = [each.form for each in choices if changed.isdisjoint(each.lacking)]
    if not forms:
        raise ValueError(f"none of its forms has all of the options {', '.join(changed)}")
    return [
        Record(form, names, *sizes, when, params, source, number, shared_by, use, scope)
        for form in forms
    ]


def _read_bounds(table: Mapping[str, Any], min_key: str, max_key: str) -> tuple[int, int]:
    low = parse_size(table.get(min_key, 0), min_key)
    high = parse_size(table.get(max_key, MAX_SIZE), max_key)
    if high < low:
        raise ValueError(f"{max_key} {high} is below {min_key} {low}")
    return low, high


def _read_device(table: Mapping[str, Any], names: Sequence[str]) -> str:
    if "device" not in table:
        return ""
    if archs.CPU in names:
        raise ValueError("device names a GPU model, so a record for cpu cannot have one")
    return gpu_names.parse(table["device"], "device")


def _read_forms(patterns: list[str], catalog: Catalog) -> tuple[Family, list[Choices]]:
    """The family, and the options of each form."""
    found = list(map(catalog.expand, patterns))
    family = found[0][0]
    for other, _ in found:
        if other is not family:
            raise ValueError(f"form must be of one family, got {family.name} and {other.name}")
    forms = dict.fromkeys(form for _, forms in found for form in forms)
    return family, list(map(family.options_of, forms))


def _read_use(use: object, family: Family, catalog: Catalog) -> str:
    if not isinstance(use, str) or is_glob(use) or (use != TORCH and "." not in use):
        raise ValueError(f'use must be "{TORCH}" or the full name of one form, got {use!r}')
    if use != TORCH:
        catalog.expand(use)
    elif not family.torch:
        raise ValueError(
            f'{family.name} cannot use "{TORCH}": its family.toml does not say `torch = true`'
        )
    return use


def _read_values(table: Mapping[str, Any], choices: Choices) -> dict[str, Value]:
    """A number or a Boolean may be in quotes."""
    values = {n: choices.read(n, v) if isinstance(v, str) else v for n, v in table.items()}
    choices.check(values)
    return values


def _check_rules(record: Record, family: Family) -> None:
    """Raises `ValueError` if every call would pass the record over."""
    which = f" for {record.form}" if record.shared_by else ""
    with located(f"impossible params{which}", ValueError):
        for backend in set(map(archs.backend, record.archs)):
            family.usable_options(record.form, backend, record.when, record.params)
