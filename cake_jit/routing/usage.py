"""Usage records: the forms and options that a run used, a line each.

    # cake_jit usage record, version 1
    family.form option=value

The first line is a comment, so files may be concatenated, and one without it is version 1.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings, textfile
from cake_jit.errors import CakeJitError, located, reraise_interrupt
from cake_jit.jit.choices import assignments, owner_of
from cake_jit.jit.family import Value
from cake_jit.routing.table import Table
from cake_jit.settings import log

FORMAT_VERSION = 1

_HEADER = re.compile(r"\s*cake_jit usage record, version (\d{1,9})")
# By the variable's value: the lines that were tried, and whether a failure has been reported.
_noted: set[tuple[str | None, str]] = set()
_warned: set[str | None] = set()


class Use(NamedTuple):
    form: str
    options: Mapping[str, Value]


def note(use: Use) -> None:
    """Adds a form and its options to `CAKE_JIT_RECORD`. The first failure is a warning."""
    name = settings.variable("CAKE_JIT_RECORD")
    line = " ".join([use.form, *assignments(use.options)])
    if (name, line) in _noted:
        return
    try:
        if file := settings.path("CAKE_JIT_RECORD"):
            _make_folder_once(file)
            textfile.append_lines(file, functools.partial(_addition, line))
    except (OSError, ValueError, CakeJitError) as error:
        reraise_interrupt(error)
        if name not in _warned:
            _warned.add(name)
            message = "cannot add %r to CAKE_JIT_RECORD=%s, which may miss later forms too: %s"
            log.warning(message, line, name, error)
    _noted.add((name, line))


def save(file: Path, uses: Iterable[Use], table: Table) -> None:
    """Adds the lines that the file lacks."""
    file.parent.mkdir(parents=True, exist_ok=True)
    for form, options in uses:
        line = " ".join([form, *assignments(table.options_of(form).complete(options))])
        with located(file, ValueError):
            textfile.append_lines(file, functools.partial(_addition, line))


def read_uses(file: Path, table: Table) -> list[Use]:
    lines = textfile.parse_lines(file, functools.partial(_parse, table=table))
    return [use for uses in lines for use in uses]


def _parse(line: str, table: Table) -> list[Use]:
    text, _, comment = line.partition("#")
    if header := _HEADER.match(comment):
        textfile.check_version(int(header[1]), FORMAT_VERSION)
    words = _words(text)
    if not words:
        return []
    pairs = [word.partition("=") for word in words[1:]]
    for name, equals, _ in pairs:
        if not equals:
            raise ValueError(f"expected NAME=VALUE after the form, got {name!r}")
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise ValueError("an option is given twice; use a line for each value")
    choices = [table.options_of(form) for form in table.matching(words[0])]
    for name, _, _ in pairs:
        owner_of(name, choices)
    return [
        Use(each.form, {n: each.read(n, text) for n, _, text in pairs if n in each.by_name})
        for each in choices
    ]


def _words(text: str) -> list[str]:
    return "=".join(part.strip() for part in text.split("=")).replace(",", " ").split()


@functools.cache
def _make_folder_once(file: Path) -> None:
    """To make it again after it was deleted would hide that the earlier lines are gone."""
    file.parent.mkdir(parents=True, exist_ok=True)


def _addition(line: str, text: str) -> str:
    """What a file that holds `text` lacks."""
    lines = [words for each in text.split("\n") if (words := _words(each.partition("#")[0]))]
    if lines and ("=" in lines[0][0] or not all("=" in word for word in lines[0][1:])):
        raise ValueError("it is not a usage record")
    if not text:
        return f"# cake_jit usage record, version {FORMAT_VERSION}\n{line}\n"
    return "" if line.split() in lines else f"{line}\n"
