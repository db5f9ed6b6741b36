"""`cake-jit show`"""

import argparse
import re
import shlex
from typing import Any

from cake_jit.cli import common
from cake_jit.errors import CakeJitError
from cake_jit.jit import arch as archs
from cake_jit.jit import cache, entry, inventory
from cake_jit.jit.choices import assignments
from cake_jit.jit.program import CONFIG_HEADER
from cake_jit.jit.resources import read_resources
from cake_jit.routing.selection import select, units_of

_COLUMNS = ["kernel", "threads", "registers", "shared bytes", "stack bytes", "spill bytes"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hash", metavar="HASH", help="a program's hash, or the start of it")
    parser.add_argument("--arch", help="only this architecture's builds")
    parser.add_argument("--source", action="store_true", help="also print the sources")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    prefix = args.hash.strip().lower()
    if not re.fullmatch("[0-9a-f]{4,20}", prefix):
        raise ValueError(f"HASH must be 4 to 20 hex digits, got {args.hash!r}")
    arch = args.arch and archs.parse(args.arch)
    items = [item for item in inventory.all_items(prefix) if arch in (None, item.arch)]
    if not items:
        raise _not_found(prefix, arch)
    if len(hashes := sorted({item.hash for item in items})) > 1:
        raise ValueError(f"{prefix} could be {' or '.join(hashes)}")

    builds = [_describe(item, args.source) for item in items]
    text = "\n\n".join(_text(hashes[0], build) for build in builds)
    common.show(args, {"hash": hashes[0], "builds": builds}, text)
    return 1 if all("fault" in build for build in builds) else 0


def _not_found(prefix: str, arch: str | None) -> CakeJitError:
    names = [arch] if arch else [archs.CPU, *map(archs.from_capability, archs.FIRST_CUDA)]
    units = [u for u in units_of(select("*", None, {}), names) if u.hash.startswith(prefix)]
    if not units or units[0].arch not in names:
        which = f"{prefix} for {arch}" if arch else prefix
        return CakeJitError(f"no cache holds {which}; see `cake-jit cache list`")
    return cache.not_prebuilt({units[0]: []}, units)


def _describe(item: inventory.Item, with_source: bool) -> dict[str, Any]:
    build: dict[str, Any] = {"arch": item.arch, "path": item.folder}
    try:
        found = entry.checked(item.folder)
    except entry.UnusableEntry as fault:
        return {**build, "fault": str(fault)}
    manifest = found.manifest
    build |= {key: manifest[key] for key in ("name", "options", "params", "compiler", "flags")}
    names = [n for n in (f"src/{CONFIG_HEADER}", *manifest["sources"]) if n in manifest["files"]]
    build["sources"] = [item.folder / name for name in names]
    log = found.read(entry.LOG).decode(errors="replace")
    build["kernels"] = [each._asdict() for each in read_resources(log)]
    if with_source:
        build["text"] = {name: found.read(name).decode(errors="replace") for name in names}
    return build


def _text(hash: str, build: dict[str, Any]) -> str:
    if "fault" in build:
        return f"{build['path']}: {build['fault']}"
    rows = [[key, " ".join(assignments(build[key]))] for key in ("options", "params") if build[key]]
    rows += [["compiler", build["compiler"]], ["flags", shlex.join(build["flags"])]]
    rows += [["source", path] for path in build["sources"]]
    parts = [f"{hash}: {build['name']} for {build['arch']}\n{common.table(rows)}"]
    if build["kernels"]:
        parts.append(common.table([_COLUMNS, *(list(each.values()) for each in build["kernels"])]))
    parts += [f"// ---- {name}\n{text}" for name, text in build.get("text", {}).items()]
    return "\n\n".join(parts)
