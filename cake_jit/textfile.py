"""Reads and rewrites the text files that people edit, however their editor saved them."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from cake_jit import locks
from cake_jit.errors import located, os_errors_as, unknown

MAX_BYTES = 4 << 20
MAX_NESTING = 8

_T = TypeVar("_T")
# No closing quote is required, so that a string that lacks one is not scanned again.
_STRING_OR_COMMENT = "|".join(
    [
        r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}',
        r"'''(?:[^']|'(?!''))*+'{0,5}",
        r'"(?:[^"\\\n]|\\.)*+"?',
        r"'[^'\n]*+'?",
        r"#.*",
    ]
)
_TOO_MANY_DOTS = rf"(?:\.[\w \t-]*+){{{MAX_NESTING}}}"
_TOO_DEEP = f"nests deeper than the limit of {MAX_NESTING} levels"


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Raises `ValueError`, without the path, for any file that cannot be read."""
    with os_errors_as(ValueError, "cannot be read"), path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"is larger than the limit of {limit >> 20} MiB")
    try:
        return _plain(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}; save it as UTF-8") from None


def parse_lines(path: Path, parse: Callable[[str], _T], limit: int = MAX_BYTES) -> list[_T]:
    """Parses each line that is not blank. A `ValueError` names the file and the line."""
    with located(path, ValueError):
        lines = read_text(path, limit).split("\n")
    parsed = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            with located(f"{path}, line {number}", ValueError):
                parsed.append(parse(line))
    return parsed


def replace_text(path: Path, text: str) -> None:
    """Writes atomically. An existing file keeps its encoding, newlines, mode and any link to it."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.read_bytes() if path.exists() else b""
    encoding = json.detect_encoding(old)
    newline = "\r\n" if "\r\n" in old.decode(encoding, errors="replace") else "\n"
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("x", encoding=encoding, newline=newline) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode & 0o7777)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_lines(path: Path, choose: Callable[[str], str]) -> None:
    """Adds the lines that `choose` returns for the file's first 4 MiB. It runs under a lock."""
    with open(path, "a+b") as file, locks.holding(path, descriptor=file.fileno()):
        file.seek(0)
        start = file.read(MAX_BYTES)
        encoding: str = json.detect_encoding(start)
        text = _plain(start.decode(encoding, errors="replace"))
        if lines := choose(text):
            # These two would write a second byte-order mark.
            utf_16 = "utf-16-be" if start.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
            encoding = {"utf-8-sig": "utf-8", "utf-16": utf_16}.get(encoding, encoding)
            newline = "\n".encode(encoding)
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(newline)))
            if text and file.read() != newline:
                lines = "\n" + lines
            file.write(lines.encode(encoding))
            file.flush()


def _plain(text: str) -> str:
    """Files that were concatenated have byte-order marks in the middle too."""
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, newest_version: int) -> dict[str, Any]:
    """Parses a document that states its format's `version`."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a page
    # tomllib's time and memory grow with the square of a dotted key's length, so look first.
    if re.search(_TOO_MANY_DOTS, re.sub(_STRING_OR_COMMENT, "_", text)):
        raise ValueError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _expect_shallow(document)
    version = document.get("version")
    quoted = isinstance(version, str) and version.isdecimal()
    check_version(int(str(version)) if quoted else version, newest_version)
    return document


def parse_json(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("must hold a JSON object")
    _expect_shallow(document)
    return document


def _expect_shallow(document: dict[str, Any]) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise ValueError(_TOO_DEEP)


def comments_in(toml: str) -> list[str]:
    return [each for each in re.findall(_STRING_OR_COMMENT, toml) if each.startswith("#")]


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"must begin with `version = {newest}`")
    if version > newest:
        raise ValueError(
            f"has format version {version}, but this cake_jit reads up to {newest}; upgrade it"
        )


def expect_table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a table, got {value!r}")
    return value


def expect_patterns(value: object, name: str) -> list[str]:
    patterns: list[Any] = value if isinstance(value, list) else [value]
    if not patterns or not all(isinstance(each, str) for each in patterns):
        raise ValueError(f"{name} must be a name, a glob or a list of them, got {value!r}")
    return patterns


def expect_keys(
    table: Mapping[str, Any], required: Collection[str], optional: Collection[str] = ()
) -> None:
    for key in table:
        if key not in required and key not in optional:
            raise ValueError(unknown("key", key, [*required, *optional]))
    for key in required:
        if key not in table:
            raise ValueError(f"`{key}` is missing")
