"""Finds each quantizing form's worst share of the floor on shapes that no route was tuned on."""

import argparse
import dataclasses
from pathlib import Path

import torch

from cake_jit.families.gated_act import workloads
from cake_jit.ops.shapes import Draw
from cake_jit.ops.workload import Workload
from cake_jit.routing.table import current_table
from cake_jit.tuning import bench, ledger, race, timer
from cake_jit.tuning.subject import Subject

FORMS = ["gated_act.mxfp8_?wd_*", "gated_act.fp8_block_?wd_*"]
DRAWS = {"M a multiple of 16": (16, 1), "any M": (1, 1), "any M, pad_to=128": (1, 128)}
ROUNDS = 5


def measure(subject, shape, pad_to):
    function, x, keywords = workloads.arguments(subject.form, shape, subject.device)
    workload = Workload.of(*workloads.planned(function, x, keywords | {"pad_to": pad_to}), None)
    program = bench.routed(current_table(), subject, workload.size, workload.rows).program
    call = race.call_of(program, workload, subject.device)
    floor, (timing,) = timer.time_with_floor([call], workload.bytes_moved, subject.device, ROUNDS)
    return bench.measurement(subject, shape, workload, program, timing, floor)


def worst_cases(device):
    table = current_table()
    for form in table.matching(FORMS):
        subject = Subject(table.family_of(form), form, device)
        for name, (multiple, pad_to) in DRAWS.items():
            if multiple == 16 or not form.endswith("row"):
                shapes = workloads.drawn_shapes(form, Draw(True, multiple))
                found = [measure(subject, shape, pad_to) for shape in shapes]
                worst = min(found, key=lambda each: each.share_of_floor)
                print(f"{form}, {name}: {worst.share_of_floor:.0%} at {worst.workload}")
                yield dataclasses.replace(
                    worst, operation=f"worst.{form}", workload=name, options={}
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ledger", type=Path, help="merge the worst cases into this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "no GPU\n")
    lines = list(worst_cases(torch.device("cuda", torch.cuda.current_device())))
    if args.ledger:
        ledger.merge(args.ledger, lines)
