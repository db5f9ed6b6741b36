"""`cake-jit routes add`"""

import argparse

from cake_jit.cli import common
from cake_jit.errors import BuildError, RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit import cache
from cake_jit.jit.program import Program
from cake_jit.routing import editor
from cake_jit.routing.record import ANY_GPU, MAX_SIZE, Record, parse_archs, parse_size

# A record for any GPU is compiled for the oldest, and for one with FP8 instructions.
_SOME_GPUS = ("sm_80", "sm_90a")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--form", required=True)
    parser.add_argument("--arch", required=True, metavar="LIST", help="such as 8.9, cuda or cpu")
    parser.add_argument("--min-size", default=0, metavar="SIZE", help="such as 2^20")
    parser.add_argument("--max-size", default=MAX_SIZE, metavar="SIZE", help="inclusive")
    for flag, what in (("--when", "an option that must hold"), ("--param", "a param")):
        parser.add_argument(flag, action="extend", nargs="+", default=[], metavar="K=V", help=what)
    common.add_route_file(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    file = (args.file or editor.default_file()).absolute()
    with editor.editing(file) as draft:
        table = draft.table()
        form, names = common.one_form(table, args.form), parse_archs(args.arch)
        family, backend = table.family_of(form), archs.backend(names[0])
        if backend not in family.backends:
            raise RouteError(f"{family.name} has no {backend} kernel")
        when = common.read_values(args.when, family.options_of(form))
        params = common.read_values(args.param, family.backends[backend].params)
        sizes = parse_size(args.min_size, "--min-size"), parse_size(args.max_size, "--max-size")
        record = Record(form, names, *sizes, when, params, str(file))
        draft.change((), [record])
        source = draft.records()[-1].source

        targets = [each for name in names for each in (_SOME_GPUS if name == ANY_GPU else [name])]
        programs = {
            each: Program(family, form, archs.backend(each), when, params) for each in targets
        }
        try:
            cache.obtain([program.units(arch)[1] for arch, program in programs.items()])
        except BuildError as error:
            raise BuildError(f"the record was not added: {error}") from None
        draft.save()
    hash = programs[targets[0]].hash
    if args.json:
        common.print_json({"file": file, "source": source, "hash": hash})
    else:
        print(
            f"{editor.spell_record(record)}\n\nadded {hash} as {source}{common.hint_to_use(file)}"
        )
    return 0
