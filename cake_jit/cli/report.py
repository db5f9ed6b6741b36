"""`cake-jit report`"""

import argparse
from pathlib import Path

from cake_jit import textfile
from cake_jit.cli import common
from cake_jit.errors import RouteError
from cake_jit.routing.table import current_table
from cake_jit.settings import log
from cake_jit.tuning import evidence, ledger, report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ledgers",
        nargs="*",
        type=Path,
        metavar="LEDGER",
        help="default: the shipped ones, those beside your route files, and your own",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("cake_jit_report.html"), metavar="FILE"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.output.is_file() and args.output.stat().st_size:
        with args.output.open("rb") as file:
            if b"html" not in file.read(32).lower():
                raise ValueError(f"{args.output} is there already and is not a page; name another")
    if args.ledgers:
        measurements = [each for path in args.ledgers for each in ledger.read(path)]
    else:
        measurements = ledger.read_existing(evidence.ledgers_of(current_table()))
    defaults = _defaults()
    standings = ledger.standings(measurements, defaults)
    if not standings:
        raise ValueError("there is no measurement to report; run `cake-jit bench` first")
    textfile.replace_text(args.output, report.page(standings, defaults))
    if args.json:
        records = [
            {
                "record": each.record.to_json(),
                "others": [other.to_json() for other in each.entrants[1:]],
                "displaced": each.displaced and each.displaced.to_json(),
            }
            for each in standings
        ]
        common.print_json({"page": args.output, "workloads": records})
    else:
        print(f"wrote {len(standings)} workloads to {args.output}")
    return 0


def _defaults() -> report.Defaults:
    """Ledgers that are named need no route file, so a bad one only makes the labels longer."""
    try:
        return current_table().defaults()
    except RouteError as error:
        log.warning("showing every option, since the defaults are unknown: %s", error)
        return {}
