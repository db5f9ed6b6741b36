"""`cake-jit cache`"""

import argparse
import time

from cake_jit.cli import common, units
from cake_jit.cli.progress import Progress
from cake_jit.errors import CakeJitError
from cake_jit.jit import folders, inventory
from cake_jit.jit.entry import CorruptEntry
from cake_jit.jit.prune import Pruner
from cake_jit.routing.selection import is_routed

_REPORT_EVERY = 1000  # entries


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("list", help="list the entries of every cache").set_defaults(run=_list)
    actions.add_parser("verify", help="check every file of them").set_defaults(run=_verify)
    actions.add_parser("path", help="print the writable cache's folder").set_defaults(run=_path)
    prune = actions.add_parser(
        "prune",
        help="trim the writable cache",
        description="Remove what killed builders left, and the entries that any option names.",
    )
    prune.add_argument(
        "--older-than", type=units.parse_duration, metavar="AGE", help="unread for this long: 30d"
    )
    prune.add_argument(
        "--max-size", type=units.parse_size, metavar="SIZE", help="the oldest, down to this: 500M"
    )
    prune.add_argument("--unused", action="store_true", help="those that no route of today uses")
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")
    prune.set_defaults(run=_prune)


def _list(args: argparse.Namespace) -> int:
    entries, rows = [], [["arch", "hash", "name", "size", "idle", "compiler", "cache"]]
    for item in inventory.all_items():
        (size, last_used, _), manifest = item.contents(), item.manifest or {}
        name = manifest.get("name", "(corrupt)" if item.is_corrupt else "(unreadable)")
        about = {key: manifest.get(key) for key in ("options", "params", "compiler", "needs")}
        about |= {"size": size, "last_used": last_used, "path": item.folder}
        entries.append({"arch": item.arch, "hash": item.hash, "name": name, **about})
        idle = units.format_duration(time.time() - last_used)
        where = manifest.get("compiler", ""), str(item.folder.parents[2])
        rows.append([item.arch, item.hash, name, units.format_size(size), idle, *where])
    total = f"{len(entries)} entries, {units.format_size(sum(each['size'] for each in entries))}"
    common.show(args, {"entries": entries}, common.table(rows) if entries else "", total)
    return 0


def _verify(args: argparse.Namespace) -> int:
    items = inventory.all_items()
    corrupt: list[dict[str, object]] = []
    unchecked: list[dict[str, object]] = []
    with Progress(len(items)) as progress:
        for count, item in enumerate(items, 1):
            if fault := item.fault():
                found = corrupt if isinstance(fault, CorruptEntry) else unchecked
                found.append({"path": item.folder, "reason": str(fault)})
            progress.advance(None if count % _REPORT_EVERY else "verifying")
    lines = [f"{each['path']}: {each['reason']}" for each in corrupt + unchecked]
    advice = "; `cake-jit prewarm` or the next call builds them anew" if corrupt else ""
    total = f"{len(items)} entries, {len(unchecked)} unchecked, {len(corrupt)} corrupt{advice}"
    facts = {"entries": len(items), "corrupt": corrupt, "unchecked": unchecked}
    common.show(args, facts, *lines, total)
    return 1 if corrupt else 0


def _path(args: argparse.Namespace) -> int:
    root = folders.writable_cache()
    if root is None:
        raise CakeJitError("there is no home folder to keep the cache in; set CAKE_JIT_CACHE_DIR")
    common.show(args, {"cache": root, "prebuilt": folders.prebuilt_caches()}, str(root))
    return 0


def _prune(args: argparse.Namespace) -> int:
    removed, spared = [], []
    if (root := folders.writable_cache()) and root.exists():
        pruner = Pruner(root if args.dry_run else folders.prepare_cache(), args.dry_run)
        pruner.sweep_leftovers()
        pruner.trim_entries(args.older_than, args.max_size, is_routed if args.unused else None)
        removed = [each._asdict() for each in pruner.removed]
        spared = [each._asdict() for each in pruner.spared]
    freed, verb = (
        sum(each["size"] for each in removed),
        "would remove" if args.dry_run else "removed",
    )
    lines = [f"{verb} {each['path']}: {each['reason']}" for each in removed]
    lines += [f"kept {each['path']}: {each['reason']}" for each in spared]
    facts = {"removed": removed, "spared": spared, "bytes": freed, "dry_run": args.dry_run}
    common.show(args, facts, *lines, f"{verb} {len(removed)} in all, {units.format_size(freed)}")
    return 0
