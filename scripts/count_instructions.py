"""Counts the SASS instructions that a thread of the `whole` kernel issues for each element."""

import argparse
import collections
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cake_jit
from cake_jit.jit import arch as archs
from cake_jit.jit import cache


def find_nvdisasm():
    wheels = (path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm"))
    return next(wheels, None) or shutil.which("nvdisasm")


def usual_path(cubin):
    """The opcodes in order. The first branch, which skips the scales' padding, is taken."""
    text = subprocess.check_output([find_nvdisasm(), "-c", cubin], text=True)
    body = text.partition("\n.text.gated_act_whole:")[2]
    opcodes, skipping_to, computing = [], None, False
    for line in body.splitlines():
        if skipping_to:
            skipping_to = None if line.startswith(f"{skipping_to}:") else skipping_to
        elif match := re.match(r"\s+/\*\w+\*/\s+(@\S+ )?(\S+?)[ ;]", line):
            opcodes.append(match[2])
            computing |= match[2].startswith("MUFU")
            if match[2].startswith("BRA") and not computing:
                skipping_to = re.search(r"\.L_\w+", line)[0]
            elif match[2] == "EXIT" and not match[1]:
                return opcodes
    raise ValueError(f"{cubin} has no such kernel")


def per_element(form, arch, size):
    program = cake_jit.route(form, arch, size).program
    (entry,) = cache.obtain(program.units(archs.parse(arch))[1:])
    elements = program.params["rows_per_thread"] * program.params["cols_per_thread"]
    counts = collections.Counter(usual_path(entry.binary))
    return {opcode: count / elements for opcode, count in counts.most_common()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--form", default="gated_act.mxfp8_fwd_row")
    parser.add_argument("--arch", default="sm_100a")
    parser.add_argument("--size", type=int, default=4096 * 7168)
    args = parser.parse_args()
    if not find_nvdisasm():
        sys.exit("nvdisasm was not found; run `pip install nvidia-cuda-nvdisasm`")
    counts = per_element(args.form, args.arch, args.size)
    for opcode, count in [*counts.items(), ("in all", sum(counts.values()))]:
        print(f"{count:6.2f}  {opcode}")


if __name__ == "__main__":
    main()
