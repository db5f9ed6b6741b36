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
    """Leaves out a kernel that this program's constants made empty, as `declare_block` is."""
    block = re.search(r"declare_blockILi(\d+)ELi(\d+)E", log)  # see common/base.h
    threads, dynamic_bytes = (int(block[1]), int(block[2])) if block else (None, 0)
    kernels, when_empty = [], 0
    for section in log.split("Compiling entry function '")[1:]:
        name = section.partition("'")[0]
        registers, shared, stack, spill = (
            int(match[1]) if (match := re.search(rf"(\d+) {words}", section)) else 0
            for words in ("registers", "bytes smem", "bytes stack frame", "bytes spill stores")
        )
        if "declare_block" in name:
            when_empty = registers
        else:
            shared += dynamic_bytes
            kernels.append(Resources(name, threads, registers, shared, stack, spill))
    return sorted(each for each in kernels if each.registers != when_empty)
