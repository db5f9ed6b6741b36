"""`cake-jit prewarm`"""

import argparse

from cake_jit.cli import common
from cake_jit.cli.progress import Progress
from cake_jit.jit import arch as archs
from cake_jit.jit import folders
from cake_jit.routing.prewarm import prewarm_units
from cake_jit.routing.selection import options_in_play, select, units_of
from cake_jit.routing.table import current_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        required=True,
        action="extend",
        nargs="+",
        metavar="LIST",
        help="such as '9.0,10.0', sm_90a or cpu",
    )
    common.add_form(parser)
    common.add_option(parser)
    parser.add_argument(
        "--from",
        dest="record",
        action="append",
        metavar="FILE",
        help="build what this usage record (CAKE_JIT_RECORD) names; may be repeated",
    )
    parser.add_argument(
        "--check", action="store_true", help="build nothing; fail if any is missing"
    )
    parser.add_argument("-j", "--jobs", type=common.positive, metavar="N", help="compilers at once")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    forms = args.form or "*"
    choices = options_in_play(current_table().matching(forms))
    variants = common.option_variants(args.option, list(choices.values()))
    uses = [use for options in variants for use in select(forms, args.record, options)]
    units = units_of(uses, archs.parse_list(args.arch))
    with Progress(len(units)) as progress:
        if not args.check:
            progress.say("building what is missing")

        def settled(unit: object, built: bool) -> None:
            progress.advance(f"built {unit}" if built else None)

        result = prewarm_units(units, args.check, args.jobs, settled)
    root = folders.writable_cache()
    text = f"all {len(result.cached)} entries are cached" if units else "nothing needs building"
    if result.built:
        text = f"{len(result.built)} built in {root}, {len(result.cached)} cached"
    common.show(args, {"cache": root, "built": result.built, "cached": result.cached}, text)
    return 0
