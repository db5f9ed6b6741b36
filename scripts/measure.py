"""Measures each family's forms and ops into its ledger. Other flags go to `cake-jit bench`."""

import argparse
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from cake_jit import cli, settings
from cake_jit.tuning import ledger

families = sorted(file.stem for file in settings.ROUTES.glob("*.toml"))
parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--family", action="append", choices=families, help="default: all")
parser.add_argument("--into", type=Path, default=settings.ROUTES, help="default: routes/")
args, flags = parser.parse_known_args()
if any(flag.partition("=")[0] in ("--form", "--op", "--ledger") for flag in flags):
    parser.error("choose with --family and --into")
if not args.into.is_dir():
    parser.error(f"{args.into} is not a folder")

failed = []
for family in args.family or families:
    with tempfile.NamedTemporaryFile() as fresh:
        try:
            status = cli.main(["bench", f"--family={family}", f"--ledger={fresh.name}", *flags])
        except Exception:  # what was measured is kept, and the other families still run
            traceback.print_exc()
            status = 1
        if measurements := ledger.read(Path(fresh.name)):
            ledger.merge(args.into / f"{family}.jsonl", measurements)
    if status == 128 + signal.SIGINT:
        sys.exit(status)
    if status:
        failed.append(family)
sys.exit(f"not measured in full: {', '.join(failed)}" if failed else 0)
