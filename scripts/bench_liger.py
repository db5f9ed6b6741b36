"""Times Liger's 31 kernels beside ours, eager PyTorch and torch.compile."""

import argparse
import dataclasses
import gc
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from liger_kernels import KERNELS

from cake_jit.ops.benchmark import BOTH, FORWARD, compiled
from cake_jit.ops.workload import normals
from cake_jit.tuning import ledger, liger_table, op_bench
from cake_jit.tuning.liger_table import COMPILED, DISAGREES, EAGER, LIGER, NOTE

PASSES = [BOTH, FORWARD]
TOLERANCE = 2**-5  # of a result's norm; peers round to BF16 at other places, and some sum in it


def draw(kernel, shape, device):
    torch.manual_seed(0)
    return kernel.inputs(normals(device, kernel.dtype), *shape)


def peers_of(kernel):
    return {
        LIGER: kernel.liger,
        **kernel.others,
        EAGER: kernel.eager,
        COMPILED: compiled(kernel.eager),
    }


def errors(results, ours, unchecked=()):
    """The norm of each result's difference from ours, over that of ours."""
    if results.keys() != ours.keys():
        raise ValueError(f"it gives {', '.join(results)}, and we give {', '.join(ours)}")

    def norm(tensor):
        return torch.linalg.vector_norm(tensor, dtype=torch.float32)

    return {
        name: (norm(results[name] - mine) / norm(mine)).item()
        for name, mine in ours.items()
        if name not in unchecked
    }


def disagreement(errors):
    """Empty if there is none. NaN is one."""
    found = []
    for name, error in errors.items():
        if not error <= TOLERANCE:
            what = name if name.startswith("output") else f"the gradient of {name}"
            found.append(f"{what} by {error:.0%}")
    return ", ".join(found)


def checked_peer(kernel, name, function, pass_, inputs, expected):
    """Its pass, and what the table is to say of it."""
    is_liger = name == LIGER
    inputs = kernel.for_liger(**inputs) if is_liger else inputs
    call = op_bench.Pass(pass_, inputs, kernel.constants, function)
    found = errors(call.first_results(), expected, kernel.unchecked if is_liger else ())
    remarks = {DISAGREES: disagreement(found), NOTE: kernel.note if is_liger else ""}
    return call, {key: text for key, text in remarks.items() if text}


def measure(name, pass_, device, patterns=("*",), rounds=None):
    """Each peer's measurement and then ours, and why each of the other peers did not run."""
    kernel = KERNELS[name]
    shape = kernel.shape if device.type == "cuda" else kernel.tiny
    inputs = draw(kernel, shape, device)
    ours = op_bench.Pass(pass_, inputs, kernel.constants, kernel.ours)
    expected = ours.first_results()

    calls, remarks, failures = {}, {}, {}
    for peer, function in peers_of(kernel).items():
        if any(fnmatchcase(peer, each) for each in patterns):
            try:
                calls[peer], remarks[peer] = checked_peer(
                    kernel, peer, function, pass_, inputs, expected
                )
            except Exception as error:  # another library's, which may be missing or unfit
                failures[peer] = f"{error!r:.300}"
    del inputs, expected

    lines = op_bench.measure(
        calls | {ledger.OURS: ours},
        shape,
        device,
        rounds or kernel.rounds,
        operation=liger_table.PREFIX + name,
        options={"pass": pass_},
        dtype=str(kernel.dtype).removeprefix("torch."),
    )
    lines = [
        dataclasses.replace(each, params=remarks.get(each.implementation, {})) for each in lines
    ]
    return lines, failures


def clean_up():
    torch.compiler.reset()  # kernels share code, and so Dynamo's limit on its graphs
    gc.collect()
    gc.freeze()  # what is left are modules, which would make each collection take half a second


def show(pass_, lines):
    (row,) = liger_table.by_pass(ledger.standings(lines))[pass_]
    name, result, _, notes, *times = row.cells()
    timed = zip(liger_table.COLUMNS[liger_table.LABELS :], times, strict=True)
    figures = ", ".join(f"{who} {time}" for who, time in timed if time)
    print(f"{name}, {pass_}: {result}. Microseconds: {figures}. {notes}".rstrip(), flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", action="append", metavar="GLOB", help="default: all")
    parser.add_argument("--peer", action="append", metavar="GLOB", help="default: all")
    parser.add_argument("--pass", action="append", choices=PASSES, dest="passes")
    parser.add_argument("--rounds", type=int, help="default: 8 to 50, by the kernel's time")
    parser.add_argument("--tiny", action="store_true", help="a trial of the script, on the CPU")
    parser.add_argument("--ledger", type=Path, help="merge the times into this file")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this needs a GPU, or --tiny")
    if args.rounds is not None and args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    args.names = []
    for pattern in args.kernel or ["*"]:
        if not (matched := [name for name in KERNELS if fnmatchcase(name, pattern)]):
            parser.error(f"--kernel {pattern} matches none of {', '.join(KERNELS)}")
        args.names += [name for name in matched if name not in args.names]
    return args


def main():
    args = parse_arguments()
    device = torch.empty(1, device="cpu" if args.tiny else "cuda").device
    incomplete = []
    for pass_ in args.passes or PASSES:
        for name in args.names:
            try:
                lines, failures = measure(name, pass_, device, args.peer or ["*"], args.rounds)
            except Exception as error:  # the other kernels are still worth their time
                lines, failures = [], {ledger.OURS: f"{error!r:.300}"}
            for who, reason in failures.items():
                print(f"{name}, {pass_}: {who} failed: {reason}", file=sys.stderr, flush=True)
                incomplete.append(name)
            if lines:
                show(pass_, lines)
                if args.ledger:
                    ledger.merge(args.ledger, lines)
            clean_up()
    if incomplete:
        sys.exit(f"not measured in full: {', '.join(dict.fromkeys(incomplete))}")


if __name__ == "__main__":
    main()
