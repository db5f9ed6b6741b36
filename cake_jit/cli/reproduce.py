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
    found = {case: case.digest(reproducible_linear, device) for case in DIGESTS}
    differing = sum(found[case] != digest for case, digest in DIGESTS.items())
    if args.json:
        cases = [
            {"case": str(case), "expected": DIGESTS[case], "digest": found[case]}
            for case in DIGESTS
        ]
        common.print_json(
            {"hardware": hardware(device), "arch": arch, "cases": cases, "differing": differing}
        )
    else:
        print(
            common.table(
                [
                    [case, found[case], "ok" if found[case] == DIGESTS[case] else "DIFFERS"]
                    for case in DIGESTS
                ]
            )
        )
        score = f"{len(DIGESTS) - differing} of {len(DIGESTS)} cases"
        print(f"{hardware(device)}, {arch}: {score} have the contract's bits")
    return 1 if differing else 0
