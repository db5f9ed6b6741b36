"""Usage records: the forms and options that a run used, a line each.

    # cake_jit usage record, version 1
    family.form option=value

The first line is a comment, so files may be concatenated, and one without it is version 1.
"""

import contextlib
import fcntl
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cake_jit import textfile
from cake_jit.jit.family import Value, assignments, owner_of
from cake_jit.jit.program import Program
from cake_jit.routing.table import Table
from cake_jit.settings import log

FORMAT_VERSION = 1

_HEADER = re.compile(r"\s*cake_jit usage record, version (\d{1,9})")
_noted: set[tuple[Path, str]] = set()


class Use(NamedTuple):
    form: str
    options: Mapping[str, Value]


def note(file: Path, use: Use | Program) -> None:
    """Adds a form and its options to a record. A failure is only a warning."""
    line = " ".join([use.form, *assignments(use.options)])
    if (file, line) not in _noted:
        _noted.add((file, line))
        try:
            _append_once(file, line)
        except (OSError, ValueError) as error:
            log.warning("cannot add %r to CAKE_JIT_RECORD=%s: %s", line, file, error)


def read_uses(file: Path, table: Table) -> list[Use]:
    where, uses = str(file), []
    try:
        for number, line in enumerate(textfile.read_text(file).split("\n"), 1):
            where = f"{file}, line {number}"
            uses += _parse(line, table)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return uses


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
    choices = [table.family_of(form).options_of(form) for form in table.matching(words[0])]
    for name, _, _ in pairs:
        owner_of(name, choices)
    return [
        Use(each.form, {n: each.read(n, text) for n, _, text in pairs if n in each.by_name})
        for each in choices
    ]


def _words(text: str) -> list[str]:
    return "=".join(part.strip() for part in text.split("=")).replace(",", " ").split()


def _append_once(file: Path, line: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "a+b", buffering=0) as stream:
        with contextlib.suppress(OSError):  # without a lock, at worst a line is there twice
            fcntl.flock(stream, fcntl.LOCK_EX)
        stream.seek(0)
        data = stream.read(textfile.MAX_BYTES)
        text = textfile.decode(data)
        lines = [words for each in text.split("\n") if (words := _words(each.partition("#")[0]))]
        if lines and ("=" in lines[0][0] or not all("=" in word for word in lines[0][1:])):
            raise ValueError("it is not a usage record")
        if line.split() not in lines:
            header = "" if text else f"# cake_jit usage record, version {FORMAT_VERSION}"
            start = "" if text.endswith("\n") else "\n"
            stream.write(f"{header}{start}{line}\n".encode(textfile.encoding_of(data)))
