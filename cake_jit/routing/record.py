"""Route records, and the TOML files that hold them."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cake_jit import textfile
from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Choices, Family, Value, flaw, is_glob, owner_of, read_patterns
from cake_jit.textfile import expect_keys, expect_table

FORMAT_VERSION = 1
ANY_GPU = "cuda"
TORCH = "torch"
MAX_SIZE = 2**63 - 1

_POWER = re.compile(r"2\s*(?:\^|\*\*)\s*(\d{1,2})")

# From a name or a glob to its family and the forms that it matches.
Expand = Callable[[str], tuple[Family, list[str]]]


class Record(NamedTuple):
    """For one form. A shared record, whose `form` is a glob or a list, gives one for each."""

    form: str
    archs: tuple[str, ...]
    min_size: int
    max_size: int  # inclusive
    when: Mapping[str, Value]  # if shared, it may hold the default of an option that `form` lacks
    params: Mapping[str, Value]
    source: str
    number: int = 0  # in its file, from 1
    shared_by: tuple[str, ...] = ()  # the names and globs of a shared record
    use: str = ""  # in place of params, TORCH or another form

    @property
    def way(self) -> tuple[Mapping[str, Value], str]:
        return self.params, self.use

    def admits(self, options: Mapping[str, Value]) -> bool:
        """Whether `when` agrees with `options` wherever both name one."""
        return all(options.get(name, value) == value for name, value in self.when.items())


class RouteFile(NamedTuple):
    """A parsed file whose records are yet to be checked, since they may need another's family."""

    path: Path
    templates: list[Path]
    tables: list[object]

    def records(self, expand: Expand, check_rules: bool) -> list[Record]:
        records = []
        for number, table in enumerate(self.tables, 1):
            source = f"{self.path}, record {number}"
            try:
                family, found = _parse(expect_table(table, "a record"), source, number, expand)
                for record in found if check_rules else ():
                    _check_rules(record, family)
            except ValueError as error:
                raise RouteError(f"{source}: {error}") from None
            records += found
        return records


def read_route_file(path: Path, text: str | None = None) -> RouteFile:
    """`text` stands in for the file's contents."""
    try:
        document = textfile.parse_toml(
            textfile.read_text(path) if text is None else text, FORMAT_VERSION
        )
        expect_keys(document, ["version"], ["route", "templates"])
        tables, folders = document.get("route", []), document.get("templates", [])
        if not isinstance(tables, list):
            raise ValueError("each record must begin with [[route]], in double brackets")
        folders = folders if isinstance(folders, list) else [folders]
        if not all(isinstance(folder, str) for folder in folders):
            raise ValueError("templates must be a folder's path, or a list of them")
    except ValueError as error:
        raise RouteError(f"{path}: {error}") from None
    return RouteFile(path, [path.parent / os.path.expanduser(each) for each in folders], tables)


def _check_rules(record: Record, family: Family) -> None:
    for backend in () if record.use else set(map(archs.backend, record.archs)):
        if reason := flaw(family, record.form, backend, {**record.when, **record.params}):
            which = f" for {record.form}" if record.shared_by else ""
            raise ValueError(f"impossible params{which}: {reason}")


def spell_size(size: int) -> str:
    return f"2^{size.bit_length() - 1}" if size >= 1024 and size.bit_count() == 1 else str(size)


def parse_archs(value: object) -> tuple[str, ...]:
    words = archs.split(value)
    return tuple(dict.fromkeys(ANY_GPU if w.lower() == ANY_GPU else archs.parse(w) for w in words))


def parse_size(value: object, name: str) -> int:
    """Reads `1048576`, `"1_048_576"` or `"2^20"`."""
    size = value
    if isinstance(value, float) and value.is_integer():
        size = int(value)
    elif isinstance(value, str):
        if power := _POWER.fullmatch(value.strip()):
            size = 2 ** int(power[1])
        elif re.fullmatch(r"\d{1,19}(_\d{1,19}){0,19}", value.strip()):
            size = int(value)
    if type(size) is not int or not 0 <= size <= MAX_SIZE:
        raise ValueError(f'{name} must be a whole number below 2^63, such as "2^20", got {value!r}')
    return size


def _read_values(table: Mapping[str, Any], choices: Choices) -> dict[str, Value]:
    """A number or a Boolean may be in quotes."""
    values = {n: choices.read(n, v) if isinstance(v, str) else v for n, v in table.items()}
    choices.check(values)
    return values


def _read_forms(patterns: list[str], expand: Expand) -> tuple[Family, list[Choices]]:
    """The family, and the options of each form."""
    found = list(map(expand, patterns))
    family = found[0][0]
    for other, _ in found:
        if other is not family:
            raise ValueError(f"form must be of one family, got {family.name} and {other.name}")
    forms = dict.fromkeys(form for _, forms in found for form in forms)
    return family, list(map(family.options_of, forms))


def _read_use(use: object, family: Family, expand: Expand) -> str:
    if not isinstance(use, str) or is_glob(use) or (use != TORCH and "." not in use):
        raise ValueError(f'use must be "{TORCH}" or the full name of one form, got {use!r}')
    if use != TORCH:
        expand(use)
    elif not family.torch:
        raise ValueError(
            f'{family.name} cannot use "{TORCH}": its family.toml does not say `torch = true`'
        )
    return use


def _parse(
    table: dict[str, Any], source: str, number: int, expand: Expand
) -> tuple[Family, list[Record]]:
    expect_keys(table, ["form", "arch"], ["params", "use", "min_size", "max_size", "when"])
    if "params" in table and "use" in table:
        raise ValueError("has both `params` and `use`; remove one")
    if "params" not in table and "use" not in table:
        raise ValueError("`params` is missing, or `use` in its place")
    patterns = read_patterns(table["form"], "form")
    shared_by = tuple(patterns) if isinstance(table["form"], list) or is_glob(patterns[0]) else ()
    family, choices = _read_forms(patterns, expand)
    names = parse_archs(table["arch"])
    use = _read_use(table["use"], family, expand) if "use" in table else ""
    params = expect_table(table.get("params", {}), "params")
    for backend in () if use else set(map(archs.backend, names)):
        if backend not in family.backends:
            raise ValueError(f"{family.name} has no {backend} kernel")
        params = _read_values(params, family.backends[backend].params)
    when = expect_table(table.get("when", {}), "when")
    for name in when:
        owner_of(name, choices)
    when = _read_values(when, family.options)
    min_size = parse_size(table.get("min_size", 0), "min_size")
    max_size = parse_size(table.get("max_size", MAX_SIZE), "max_size")
    if max_size < min_size:
        raise ValueError(f"max_size {max_size} is below min_size {min_size}")
    changed = family.options.changed(when).keys()  # no call of a form that lacks one is admitted
    forms = [each.form for each in choices if changed.isdisjoint(each.lacking)]
    if not forms:
        raise ValueError(f"none of its forms has all of the options {', '.join(changed)}")
    return family, [
        Record(form, names, min_size, max_size, when, params, source, number, shared_by, use)
        for form in forms
    ]
