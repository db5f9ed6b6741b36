"""Edits a route file as text, so that its comments and layout survive."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from cake_jit import locks, textfile
from cake_jit.errors import RouteError
from cake_jit.jit.family import Value, literal
from cake_jit.routing.record import FORMAT_VERSION, MAX_SIZE, Record, read_route_file, spell_size
from cake_jit.routing.table import Table, user_paths

DEFAULT_NAME = "cake_jit_routes.toml"

_HEADER = re.compile(r"""\s*\[\[\s*["']?route["']?\s*\]\]""")


def default_file() -> Path:
    """The first file of `CAKE_JIT_ROUTES`, or else one in the working folder."""
    first = next(iter(user_paths()), Path.cwd())
    is_folder = first.is_dir() or (not first.exists() and first.suffix.lower() != ".toml")
    return first / DEFAULT_NAME if is_folder else first


class Draft:
    """A route file with unsaved changes, and the table that it would give."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            text = textfile.read_text(path) if os.path.lexists(path) else ""
        except ValueError as error:
            raise RouteError(f"{path}: {error}") from None
        self.text = text if text.strip() else f"version = {FORMAT_VERSION}\n"

    def table(self) -> Table:
        """Raises `RouteError` if a record is invalid or ties with another."""
        # The variable may already name the file, or its folder, that is about to be made.
        others = [
            path
            for path in user_paths()
            if path.exists() or path not in (self.path, self.path.parent)
        ]
        return Table([self.path, *others], {self.path: self.text})

    def records(self) -> list[Record]:
        return read_route_file(self.path, self.text).records(self.table().expand, True)

    def change(self, remove: Collection[int], add: Sequence[Record]) -> None:
        """`remove` holds records' numbers. New records go at the end."""
        kept, number = [], 0
        for line in self.text.rstrip("\n").split("\n"):
            number += bool(_HEADER.match(line))
            if number not in remove:
                kept.append(line)
            elif "#" in line:  # no value in a record can hold one, so it starts a comment
                kept.append(line[line.index("#") :])
        if number != len({record.number for record in self.records()}):
            raise RouteError(f"{self.path}: to be edited, each record must begin with [[route]]")
        self.text = "\n\n".join(["\n".join(kept).rstrip("\n"), *map(spell_record, add)]) + "\n"

    def save(self) -> None:
        self.records()
        if len(self.text.encode()) > textfile.MAX_BYTES:
            raise RouteError(f"{self.path} would be larger than the limit; start another file")
        textfile.replace_text(self.path, self.text)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Draft]:
    """A draft that no other cake_jit process is editing. Nothing is written until it is saved."""
    folder = Path(os.path.realpath(path)).parent
    folder.mkdir(parents=True, exist_ok=True)
    with locks.holding(folder):  # the file itself is replaced, so it cannot hold a lock
        yield Draft(path)


def spell_record(record: Record) -> str:
    names = ", ".join(map(literal, record.archs))
    lines = ["[[route]]", f"form = {literal(record.form)}"]
    lines.append(f"arch = {names}" if len(record.archs) == 1 else f"arch = [{names}]")
    for key, size, default in (
        ("min_size", record.min_size, 0),
        ("max_size", record.max_size, MAX_SIZE),
    ):
        if size != default:
            lines.append(
                f"{key} = {literal(spell_size(size)) if '^' in spell_size(size) else size}"
            )
    if record.when:
        lines.append(f"when = {_inline(record.when)}")
    way = f"use = {literal(record.use)}" if record.use else f"params = {_inline(record.params)}"
    return "\n".join([*lines, way])


def _inline(values: Mapping[str, Value]) -> str:
    pairs = ", ".join(f"{name} = {literal(value)}" for name, value in values.items())
    return f"{{ {pairs} }}" if pairs else "{}"
