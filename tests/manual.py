"""The code blocks of the README and the docs. Words after the language say what a block needs."""

import re
import runpy
from pathlib import Path
from typing import NamedTuple

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    page: Path
    language: str
    kind: str
    code: str


BLOCKS = [
    Block(page, *found)
    for page in PAGES
    for found in re.findall(r"(?ms)^```(\w*) ?(\S*)\n(.*?)^```$", page.read_text())
]


def blocks(language, kind):
    return [each for each in BLOCKS if (each.language, each.kind) == (language, kind)]


def pages_with(kind):
    return sorted({each.page for each in blocks("python", kind)})


def run_examples(page, kind, folder):
    """A page's plain examples and those of `kind`, in order, as one script. Returns its names."""
    chosen = [each for each in BLOCKS if each[:2] == (page, "python") and each.kind in ("", kind)]
    script = folder / "example.py"
    script.write_text("\n".join(each.code for each in chosen))
    return runpy.run_path(str(script))
