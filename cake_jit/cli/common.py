"""Arguments and output that several commands share."""

import argparse
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from cake_jit.jit.choices import Choices, every_combination, owner_of
from cake_jit.jit.family import Value
from cake_jit.routing.route_file import is_route_file, is_shipped, user_paths
from cake_jit.routing.table import Table


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[x\N{MULTIPLICATION SIGN},]\s*", text.strip().lower())
    if not all(part.isdecimal() and 0 < int(part) < 2**31 for part in parts):
        raise argparse.ArgumentTypeError(f"must be like 4096x7168, got {text!r}")
    return tuple(map(int, parts))


def add_form(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--form",
        action="append",
        metavar="GLOB",
        help="forms to take, such as '*fwd*'; may be repeated (default: all)",
    )


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="K=V",
        help="set an option; may be repeated",
    )


def add_route_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--file",
        type=Path,
        help="the route file to write (default: the first of CAKE_JIT_ROUTES, or a new one here)",
    )


def hint_to_use(file: Path) -> str:
    places = [file.resolve(), file.parent.resolve()] if is_route_file(file) else [file.resolve()]
    if is_shipped(file) or any(path.resolve() in places for path in user_paths()):
        return ""
    paths = os.pathsep.join(map(str, [file, *user_paths()]))
    return f"\nTo use it: export CAKE_JIT_ROUTES={shlex.quote(paths)}"


def one_form(table: Table, pattern: str, flag: str = "--form") -> str:
    first, *others = table.matching(pattern)
    if others:
        raise ValueError(f"{flag} must name one form, but {pattern!r} matches {1 + len(others)}")
    return first


def read_values(assignments: Sequence[str], choices: Choices) -> dict[str, Value]:
    pairs = list(map(_split, assignments))
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"each {choices.kind} must be given once, got {' '.join(assignments)}")
    return {name: choices.read(name, text) for name, text in pairs}


def option_variants(
    assignments: Sequence[str], choices: Sequence[Choices]
) -> list[dict[str, Value]]:
    """Every combination of the values given. `choices` are the chosen forms' options."""
    values: dict[str, list[Value]] = {}
    for name, texts in map(_split, assignments):
        owner = owner_of(name, choices)
        values.setdefault(name, []).extend(owner.read(name, text) for text in texts.split(","))
    return every_combination(**values)


def _split(assignment: str) -> tuple[str, str]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise ValueError(f"a setting must be like dtype=bf16, got {assignment!r}")
    return name, text


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def show(args: argparse.Namespace, facts: object, *lines: str) -> None:
    """Prints the facts if `--json` was given, and otherwise those lines that are not empty."""
    if args.json:
        print_json(facts)
    else:
        print("\n".join(filter(None, lines)))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
