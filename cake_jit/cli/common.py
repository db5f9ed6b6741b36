"""Arguments and output that several commands share."""

import argparse
import json
import re
from collections.abc import Sequence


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


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
