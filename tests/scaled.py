"""A copy of the axpy example with three forms, of which two have the option `negate`."""

import shutil
from pathlib import Path

AXPY = Path(__file__).parents[1] / "scripts/examples/axpy"
FORMS = """
fwd = { kind = 0 }
bwd = { kind = 1 }
plain = { kind = 2 }

[options]
negate = { values = [false, true], default = false, forms = ["*wd"] }
width = { values = [1, 2], default = 1 }
"""
FALLBACK = 'form = "scaled.*"\narch = ["cuda", "cpu"]\nparams = {}'


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def make(parent):
    """Returns its route file."""
    folder = shutil.copytree(AXPY, parent / "scaled")
    edit(folder / "family.toml", "f32 = {}", FORMS)
    edit(folder / "family.toml", "[1024, 16384]", "[1024, 4096, 16384]")
    edit(folder / "kernel_cpu.cc", "+ args.y[i]", "+ (config::negate ? -args.y[i] : args.y[i])")
    edit(folder / "workloads.py", "x + y]", 'x + (-y if options.get("negate") else y)]')
    check = '    assert ("negate" in options) == form.endswith("wd")\n'
    edit(folder / "workloads.py", "    x, y =", f"{check}    x, y =")
    return write(folder / "routes.toml", FALLBACK)


def record(form, more="", chunk=1024):
    return f'form = {form!r}\narch = "cpu"\n{more}\nparams = {{ chunk = {chunk} }}'


def write(file, *records):
    text = "".join(f"\n[[route]]\n{each}\n" for each in records)
    file.write_text(f'version = 1\ntemplates = "."\n{text}')
    return file
