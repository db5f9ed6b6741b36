"""Copies of the example family, for records that use another way."""

import shutil
from pathlib import Path

AXPY = Path(__file__).parents[1] / "scripts/examples/axpy"


def family(folder, top="", forms="ab", options="", cpu=True):
    shutil.copytree(AXPY, folder)
    text = (folder / "family.toml").read_text()
    constants = "\n".join(f"{form} = {{ number = {n} }}" for n, form in enumerate(forms))
    text = text.replace("[forms]\nf32 = {}", f"{top}\n[forms]\n{constants}\n[options]\n{options}")
    (folder / "family.toml").write_text(text if cpu else text[: text.index("[cpu]")])


def record(form, text, arch="cpu", **sizes):
    bounds = "".join(f"{key} = {size}\n" for key, size in sizes.items())
    return f'[[route]]\nform = "{form}"\narch = "{arch}"\n{bounds}{text}\n'


def routes(root, *records):
    """A fallback for each family in `root`, then `records`."""
    files = sorted(root.glob("*/family.toml"))
    text = f"version = 1\ntemplates = {[file.parent.name for file in files]}\n"
    for file in files:
        arch = "cuda cpu" if "[cpu]" in file.read_text() else "cuda"
        text += record(f"{file.parent.name}.*", "params = {}", arch)
    (root / "routes.toml").write_text(text + "".join(records))
    return root / "routes.toml"
