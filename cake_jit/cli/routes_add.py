"""`cake-jit routes add`"""

import argparse
from typing import Any

from cake_jit.cli import common
from cake_jit.errors import BuildError
from cake_jit.jit import arch as archs
from cake_jit.jit import cache
from cake_jit.jit.family import Family
from cake_jit.routing import editor, gpu_names
from cake_jit.routing.record import (
    ANY_GPU,
    MAX_SIZE,
    TORCH,
    Record,
    Scope,
    parse_archs,
    parse_multiple,
    parse_size,
)

# A record for any GPU is compiled for the oldest, and for one with FP8 instructions.
_SOME_GPUS = ("sm_80", "sm_90a")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--form", required=True)
    parser.add_argument("--arch", required=True, metavar="LIST", help="such as 8.9, cuda or cpu")
    parser.add_argument("--device", metavar="NAME", help="a GPU model, such as H200, or a glob")
    parser.add_argument("--min-size", default=0, metavar="SIZE", help="such as 2^20")
    parser.add_argument("--max-size", default=MAX_SIZE, metavar="SIZE", help="inclusive")
    parser.add_argument("--min-rows", default=0, metavar="ROWS")
    parser.add_argument("--max-rows", default=MAX_SIZE, metavar="ROWS", help="inclusive")
    parser.add_argument("--rows-multiple", default=1, metavar="ROWS", help="a power of two")
    values: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "K=V"}
    parser.add_argument("--when", help="an option that must hold", **values)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--param", help="a param", **values)
    either.add_argument("--use", metavar="FORM", help="in place of params: another form, or torch")
    common.add_route_file(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    file = (args.file or editor.default_file()).absolute()
    device = "" if args.device is None else gpu_names.parse(args.device, "--device")
    rows = parse_size(args.min_rows, "--min-rows"), parse_size(args.max_rows, "--max-rows")
    scope = Scope(device, *rows, parse_multiple(args.rows_multiple, "--rows-multiple"))
    with editor.editing(file) as draft:
        table = draft.table
        form, names = common.one_form(table, args.form), parse_archs(args.arch)
        family = table.family_of(form)
        when = common.read_values(args.when, family.options_of(form))
        sizes = parse_size(args.min_size, "--min-size"), parse_size(args.max_size, "--max-size")
        record = Record(form, names, *sizes, when, {}, str(file), scope=scope)
        if args.use is None:
            params = family.params_of(archs.backend(names[0]))
            record = record._replace(params=common.read_values(args.param, params))
        else:
            use = TORCH if args.use == TORCH else common.one_form(table, args.use, "--use")
            record = record._replace(use=use)
        draft.change((), [record])
        source = draft.records[-1].source
        if record.use:
            draft.table.check_uses(form)
        hash = None if record.use else _compile(record, family)
        draft.save()
    added = f"added {hash or 'it'} as {source}{common.hint_to_use(file)}"
    facts = {"file": file, "source": source, "hash": hash}
    common.show(args, facts, editor.spell_record(record), f"\n{added}")
    return 0


def _compile(record: Record, family: Family) -> str:
    """Returns the hash on its first architecture."""
    targets = [arch for n in record.archs for arch in (_SOME_GPUS if n == ANY_GPU else [n])]
    programs = {arch: record.program(family, arch) for arch in targets}
    try:
        cache.obtain([program.units(arch)[1] for arch, program in programs.items()])
    except BuildError as error:
        raise BuildError(f"the record was not added: {error}") from None
    return programs[targets[0]].hash
