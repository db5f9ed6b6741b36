"""Architecture names: `sm_90a` and the like, or `cpu`."""

import re
from collections.abc import Iterable

CPU = "cpu"

# The first CUDA release that cake_jit can use for each compute capability.
FIRST_CUDA = {
    80: (12, 0),
    86: (12, 0),
    87: (12, 0),
    88: (13, 0),
    89: (12, 0),
    90: (12, 0),
    100: (12, 8),
    101: (12, 8),
    103: (12, 9),
    107: (13, 4),
    110: (13, 0),
    120: (12, 8),
    121: (12, 9),
}
OLDEST = min(FIRST_CUDA)
LAST_CUDA_MAJOR = {101: 12}  # CUDA 13 calls it sm_110

_SPELLING = re.compile(r"(?:(?:sm|compute)[_-]?)?(\d{1,2})[._]?(\d)(a?)(?:\+ptx|-real)?")


def from_capability(number: int) -> str:
    """From Hopper on, programs use the architecture-specific `a` target."""
    return f"sm_{number}a" if number >= 90 else f"sm_{number}"


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def backend(arch: str) -> str:
    return CPU if arch == CPU else "cuda"


def parse(text: object) -> str:
    """Reads `9.0`, `9.0a`, `90a`, `sm_90`, `SM90`, `8.9+PTX` or `cpu`."""
    spelling = str(text).strip().lower()
    if spelling == CPU:
        return CPU
    if match := _SPELLING.fullmatch(spelling):
        number = int(match[1] + match[2])
        if number in FIRST_CUDA and (number >= 90 or not match[3]):
            return from_capability(number)
    known = ", ".join(map(from_capability, FIRST_CUDA))
    raise ValueError(f"unknown architecture {text!r}; choose from cpu, {known}")


def split(value: object) -> list[str]:
    """The words of a list, or of text split by spaces, commas or semicolons."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [word for item in items for word in re.split(r"[\s,;]+", str(item)) if word]
    if not words:
        raise ValueError("arch must name at least one architecture, such as sm_90a or cpu")
    return words


def parse_list(value: object) -> list[str]:
    return list(dict.fromkeys(map(parse, split(value))))
