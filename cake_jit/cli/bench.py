"""`cake-jit bench`"""

import argparse
import dataclasses
import re

from cake_jit.cli import common
from cake_jit.errors import CakeJitError
from cake_jit.routing.devices import target_of
from cake_jit.routing.table import current_table

_ROW = "{:<26} {:>14} {:>11} {:>7} {:>8} {:>11} {:>9}"


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_form(parser)
    parser.add_argument(
        "--shape",
        action="append",
        type=common.shape,
        metavar="MxK",
        help="may be repeated (default: each form's own list)",
    )
    parser.add_argument("--device", help="cpu or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--rounds", type=common.positive, default=25, help="default: 25")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    forms = current_table().matching(args.form or "*")

    import torch

    from cake_jit.tuning import bench, timer
    from cake_jit.tuning.workload import workloads_of

    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    arch, device = target_of(name).arch, torch.device(name)
    about = {"hardware": bench.hardware(device), "arch": arch, "method": timer.method(device)}
    if not args.json:
        print("{hardware}, {arch}: {method}".format(**about))
        print(_ROW.format("form", "shape", "time (us)", "spread", "GB/s", "floor (us)", "of floor"))

    results, skipped = [], []
    for form in forms:
        for shape in args.shape or workloads_of(form).shapes(form, device):
            label = " x ".join(map(str, shape))
            try:
                result = bench.bench(form, shape, device, args.rounds)
            except RuntimeError as error:
                # On the CPU, torch has no exception of its own for this.
                if not re.search("out of memory|allocate memory|overflow", str(error)):
                    raise
                if args.shape:
                    raise CakeJitError(f"{form} at {label} does not fit in memory") from None
                skipped.append({"form": form, "shape": shape})
                cells = ["no memory", *[""] * 4]
            else:
                results.append(dataclasses.asdict(result))
                cells = [
                    f"{result.microseconds:.2f}",
                    f"{result.spread:.1%}",
                    f"{result.gigabytes_per_second:.1f}",
                    f"{result.floor_microseconds:.2f}",
                    f"{result.share_of_floor:.1%}",
                ]
            if not args.json:
                print(_ROW.format(form, label, *cells), flush=True)
    if args.json:
        common.print_json({**about, "results": results, "skipped": skipped})
    return 0
