"""What `bench` and `tune` share: their subjects, and the ledger that they write."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from cake_jit.cli import common
from cake_jit.jit.choices import assignments
from cake_jit.routing.devices import target_of
from cake_jit.routing.table import Table
from cake_jit.settings import log
from cake_jit.tuning import ledger

if TYPE_CHECKING:
    import torch

    from cake_jit.ops.workload import Shape
    from cake_jit.tuning.op_bench import OpSubject
    from cake_jit.tuning.subject import Subject

AnySubject = TypeVar("AnySubject", bound="Subject | OpSubject")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_form(parser)
    parser.add_argument(
        "--shape",
        action="append",
        type=common.shape,
        metavar="MxK",
        help="for the forms with as many sizes; may be repeated (default: each form's own list)",
    )
    common.add_option(parser)
    parser.add_argument("--device", help="cpu or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--ledger",
        type=Path,
        metavar="FILE",
        help="where to add the measurements (default: CAKE_JIT_LEDGER, or in ~/.local/state)",
    )


def device_of(args: argparse.Namespace) -> torch.device:
    import torch

    arch, index = target_of(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return torch.device("cpu") if arch == "cpu" else torch.device("cuda", index)


def subjects(args: argparse.Namespace, table: Table, all_options: bool = False) -> list[Subject]:
    families = {form: table.family_of(form) for form in table.matching(args.form or "*")}
    choices = {form: family.options_of(form) for form, family in families.items()}
    variants = common.option_variants(args.option, list(choices.values()))

    from cake_jit.tuning.subject import Subject

    device = device_of(args)
    forms = [
        form
        for form, family in families.items()
        if device.type in family.backends and family.workloads
    ]
    distinct = dict.fromkeys(
        (form, tuple(choices[form].among(variant).items()))
        for form in forms or families
        for variant in variants
    )
    return [
        Subject(families[form], form, device, dict(options), all_options)
        for form, options in distinct
    ]


def shapes(
    args: argparse.Namespace, subjects: Sequence[AnySubject], for_tuning: bool = False
) -> dict[AnySubject, list[Shape]]:
    """What to measure each at. Those that no `--shape` suits are left out."""
    own = {subject: subject.shapes(for_tuning) for subject in subjects}
    if not args.shape:
        return own
    chosen: dict[AnySubject, list[Shape]] = {subject: [] for subject in subjects}
    for shape in args.shape:
        suited = [each for each in subjects if len(shape) in map(len, own[each])]
        for subject in suited or subjects:  # whose families then take it, or say what is wrong
            chosen[subject].append(shape)
    return {subject: each for subject, each in chosen.items() if each}


def label(subject: Subject | OpSubject) -> str:
    """Its form or op, and its options that are not the defaults."""
    family = getattr(subject, "family", None)
    options = family.options.changed(subject.options) if family else subject.options
    return " ".join([subject.operation, *assignments(options)])


def save(args: argparse.Namespace, measurements: Sequence[ledger.Measurement]) -> None:
    """Only a ledger that was asked for is worth failing over."""
    if path := args.ledger or ledger.default_path():
        try:
            ledger.append(path, measurements)
        except OSError as error:
            if args.ledger or (isinstance(error, TimeoutError) and error.errno is None):
                raise
            log.warning("cannot add to the ledger %s: %s", path, error.strerror)
