"""`cake-jit reproduce`"""

import argparse

from cake_jit.cli import common
from cake_jit.routing.devices import target_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda:N (default: the GPU if there is one)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import torch

    from cake_jit.families.reproducible_linear.digests import DIGESTS
    from cake_jit.families.reproducible_linear.op import reproducible_linear
    from cake_jit.tuning.bench import hardware

    arch, index = target_of(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    device = torch.device("cpu") if arch == "cpu" else torch.device("cuda", index)
    cases, rows = [], []
    for case, expected in DIGESTS.items():
        digest = case.digest(reproducible_linear, device)
        cases.append({"case": str(case), "expected": expected, "digest": digest})
        rows.append([case, digest, "ok" if digest == expected else "DIFFERS"])
    differing = sum(each["digest"] != each["expected"] for each in cases)
    facts = {"hardware": hardware(device), "arch": arch, "cases": cases, "differing": differing}
    score = f"{len(cases) - differing} of {len(cases)} cases have the contract's bits"
    common.show(args, facts, common.table(rows), f"{hardware(device)}, {arch}: {score}")
    return 1 if differing else 0
