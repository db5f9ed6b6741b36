"""`cake-jit prewarm`"""

import argparse

from cake_jit.cli import common
from cake_jit.cli.progress import Progress
from cake_jit.jit import arch as archs
from cake_jit.jit import folders
from cake_jit.routing.prewarm import prewarm_units
from cake_jit.routing.selection import Selection, options_in_play, select, units_of, with_needs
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
        "--vllm",
        metavar="MODEL_OR_CONFIG",
        help="build what the vLLM plugin needs for this config.json, folder or hub name",
    )
    parser.add_argument(
        "--check", action="store_true", help="build nothing; fail if any is missing"
    )
    parser.add_argument("-j", "--jobs", type=common.positive, metavar="N", help="compilers at once")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    names = archs.parse_list(args.arch)
    units = units_of(_chosen(args), names)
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


def _chosen(args: argparse.Namespace) -> Selection:
    forms = args.form or "*"
    choices = options_in_play(current_table().matching(forms))
    variants = common.option_variants(args.option, list(choices.values()))
    if args.vllm is None:
        return [use for options in variants for use in select(forms, args.record, options)]
    if args.form or args.record or any(options.keys() - {"dtype"} for options in variants):
        raise ValueError("--vllm chooses the forms itself; beside it give only --option dtype=")
    from cake_jit.integrations.vllm.checkpoint import forms_of, read_config

    config = read_config(args.vllm)
    return with_needs([use for each in variants for use in forms_of(config, each.get("dtype"))])
