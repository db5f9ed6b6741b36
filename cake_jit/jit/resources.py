"""What a cubin's kernels use, from the report that ptxas leaves in the build log."""

import re
from typing import NamedTuple


class Resources(NamedTuple):
    kernel: str
    threads: int | None
    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int


def read_resources(log: str) -> list[Resources]:
    block = re.search(r"declare_blockILi(\d+)ELi(\d+)E", log)  # see common/base.h
    threads, dynamic_bytes = (int(block[1]), int(block[2])) if block else (None, 0)
    kernels = []
    for section in log.split("Compiling entry function '")[1:]:
        name = section.partition("'")[0]
        if "declare_block" not in name:
            registers, shared, stack, spill = (
                int(match[1]) if (match := re.search(rf"(\d+) {words}", section)) else 0
                for words in ("registers", "bytes smem", "bytes stack frame", "bytes spill stores")
            )
            kernels.append(
                Resources(name, threads, registers, shared + dynamic_bytes, stack, spill)
            )
    return sorted(kernels)
