"""Route records, and the TOML files that hold them."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cake_jit import textfile
from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Family, Value
from cake_jit.textfile import expect_keys, expect_table

FORMAT_VERSION = 1
ANY_GPU = "cuda"
MAX_SIZE = 2**63 - 1

_POWER = re.compile(r"2\s*(?:\^|\*\*)\s*(\d{1,2})")


class Record(NamedTuple):
    form: str
    archs: tuple[str, ...]
    min_size: int
    max_size: int  # inclusive
    when: Mapping[str, Value]
    params: Mapping[str, Value]
    source: str

    def admits(self, options: Mapping[str, Value]) -> bool:
        """Whether `when` agrees with `options` wherever both name one."""
        return all(options.get(name, value) == value for name, value in self.when.items())


def read_records(file: Path, family_of: Callable[[str], Family]) -> list[Record]:
    source = str(file)
    try:
        document = textfile.parse_toml(textfile.read_text(file), FORMAT_VERSION)
        expect_keys(document, ["version"], ["route"])
        tables = document.get("route", [])
        if not isinstance(tables, list):
            raise ValueError("each record must begin with [[route]], in double brackets")
        records = []
        for number, table in enumerate(tables, 1):
            source = f"{file}, record {number}"
            records.append(_parse(expect_table(table, "a record"), source, family_of))
    except ValueError as error:
        raise RouteError(f"{source}: {error}") from None
    return records


def parse_size(value: object, name: str) -> int:
    """Reads `1048576`, `"1_048_576"` or `"2^20"`."""
    size = value
    if isinstance(value, str):
        if power := _POWER.fullmatch(value.strip()):
            size = 2 ** int(power[1])
        elif re.fullmatch(r"\d{1,19}(_\d{1,19}){0,19}", value.strip()):
            size = int(value)
    if type(size) is not int or not 0 <= size <= MAX_SIZE:
        raise ValueError(f'{name} must be a whole number below 2^63, such as "2^20", got {value!r}')
    return size


def _parse(table: dict[str, Any], source: str, family_of: Callable[[str], Family]) -> Record:
    expect_keys(table, ["form", "arch", "params"], ["min_size", "max_size", "when"])
    form = str(table["form"])
    family = family_of(form)
    names = [
        ANY_GPU if word.lower() == ANY_GPU else archs.parse(word)
        for word in archs.split(table["arch"])
    ]
    params = expect_table(table["params"], "params")
    for backend in set(map(archs.backend, names)):
        if backend not in family.backends:
            raise ValueError(f"{family.name} has no {backend} kernel")
        family.backends[backend].params.check(params)
    when = expect_table(table.get("when", {}), "when")
    family.options.check(when)
    min_size = parse_size(table.get("min_size", 0), "min_size")
    max_size = parse_size(table.get("max_size", MAX_SIZE), "max_size")
    if max_size < min_size:
        raise ValueError(f"max_size {max_size} is below min_size {min_size}")
    return Record(form, tuple(dict.fromkeys(names)), min_size, max_size, when, params, source)
