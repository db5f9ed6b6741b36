"""Edits a route file, and keeps its comments and layout."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from cake_jit import locks, textfile
from cake_jit.errors import RouteError, located
from cake_jit.jit.choices import literal
from cake_jit.jit.family import Values
from cake_jit.routing.record import MAX_SIZE, Record, spell_size
from cake_jit.routing.route_file import FORMAT_VERSION, RouteFile, is_shipped, user_paths
from cake_jit.routing.table import Table

DEFAULT_NAME = "cake_jit_routes.toml"


def default_file() -> Path:
    """The first file of `CAKE_JIT_ROUTES`, or else one in the working folder."""
    first = next(iter(user_paths()), Path.cwd())
    is_folder = first.is_dir() or (not first.exists() and first.suffix.lower() != ".toml")
    return first / DEFAULT_NAME if is_folder else first


class Draft:
    """A route file with unsaved changes, its records, and the table that it would give."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with located(path):
            text = textfile.read_text(path) if os.path.lexists(path) else ""
        self._take(text if text.strip() else "version = 1\n")

    def layer(self, form: str, arch: str) -> list[Record]:
        """The records, of any file, that this file's records for `arch` are ranked among."""
        layers = self.table.layers(form, arch)
        return layers[len(layers) // 2 if is_shipped(self.path) else 0]

    def change(self, remove: Collection[int], add: Sequence[Record]) -> None:
        """`remove` holds records' numbers; their comments stay. New records go at the end.

        The file keeps its version unless a new record needs a later one.
        """
        import tomlkit

        with located(self.path):
            document = tomlkit.parse(self._text.replace("\N{NO-BREAK SPACE}", " "))
            tables = document.get("route", tomlkit.aot())
            if not isinstance(tables, tomlkit.items.AoT):
                raise ValueError("to be edited, each record must begin with [[route]]")
        comments = ""
        for number, table in enumerate(tables, 1):
            if number in remove:
                found = textfile.comments_in(f"{table.trivia.comment}\n{table.as_string()}")
                comments += "".join(f"{comment}\n" for comment in found)
            else:
                table.trivia.indent, comments = comments + table.trivia.indent, ""
        for number in sorted(remove, reverse=True):
            del tables[number - 1]
        if has_scope := any(record.scope.stated for record in add):
            document["version"] = FORMAT_VERSION
        kept = tomlkit.dumps(document) + comments if remove or has_scope else self._text
        self._take("\n\n".join([kept.rstrip("\n"), *map(spell_record, add)]) + "\n")

    def save(self) -> None:
        if len(self._text.encode()) > textfile.MAX_BYTES:
            raise RouteError(f"{self.path} would be larger than the limit; start another file")
        textfile.replace_text(self.path, self._text)

    def _take(self, text: str) -> None:
        """Raises `RouteError` if a record is invalid or ties with another."""
        # The variable may already name the file, or its folder, that is about to be made.
        future = (self.path, self.path.parent)
        others = [path for path in user_paths() if path.exists() or path not in future]
        self.table = Table([self.path, *others], {self.path: text})
        self.records = RouteFile(self.path, text).records(self.table)
        self._text = text


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Draft]:
    """A draft that no other cake_jit process is editing. Nothing is written until it is saved."""
    folder = Path(os.path.realpath(path)).parent
    folder.mkdir(parents=True, exist_ok=True)
    with locks.holding(folder):  # the file itself is replaced, so it cannot hold a lock
        yield Draft(path)


def spell_record(record: Record) -> str:
    forms = record.shared_by or (record.form,)
    lines = ["[[route]]", f"form = {_names(forms)}", f"arch = {_names(record.archs)}"]
    if record.scope.device:
        lines.append(f"device = {json.dumps(record.scope.device, ensure_ascii=False)}")
    bounds = [
        ("min_size", record.min_size, 0),
        ("max_size", record.max_size, MAX_SIZE),
        ("min_rows", record.scope.min_rows, 0),
        ("max_rows", record.scope.max_rows, MAX_SIZE),
        ("rows_multiple", record.scope.rows_multiple, 1),
    ]
    for key, size, default in bounds:
        if size != default:
            text = spell_size(size)
            lines.append(f"{key} = {text if text.isdecimal() else literal(text)}")
    if record.when:
        lines.append(f"when = {_inline(record.when)}")
    last = f"use = {literal(record.use)}" if record.use else f"params = {_inline(record.params)}"
    return "\n".join([*lines, last])


def _names(names: Sequence[str]) -> str:
    return literal(names[0]) if len(names) == 1 else json.dumps(names)


def _inline(values: Values) -> str:
    pairs = ", ".join(f"{name} = {literal(value)}" for name, value in values.items())
    return f"{{ {pairs} }}" if pairs else "{}"
