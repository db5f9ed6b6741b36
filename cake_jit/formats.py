"""The FP8 and FP4 formats, and how their codes and scales are laid out."""

import math
from typing import NamedTuple

import torch

from cake_jit.errors import unknown

E4M3, E8M0, E2M1X2 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
BYTES_WILL_DO = (E8M0, E2M1X2)  # Inductor can neither read nor mutate these, so uint8 stands in
AMAX_FLOOR = 1e-10
PAD_TO = (1, 16, 32, 64, 128)


class Format(NamedTuple):
    """One scale serves `block_rows` x `block` values of a side, where None stands for all."""

    block: int | None
    layouts: tuple[str, ...]  # of the scales; the default first
    block_rows: int | None = 1
    scales: torch.dtype = torch.float32
    codes: torch.dtype = E4M3

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.codes == E2M1X2 else 1

    @property
    def has_colwise(self) -> bool:
        return self.block is not None and not self.has_global_scale

    @property
    def has_global_scale(self) -> bool:
        """Whether the caller may give a scale above those of the blocks."""
        return self.scales == E4M3

    @property
    def is_given(self) -> bool:
        """One pass cannot find a whole matrix's scale, so the caller gives it."""
        return self.block_rows is None


FORMATS = {
    "mxfp8": Format(32, ("swizzled", "linear"), scales=E8M0),
    "mxfp4": Format(32, ("swizzled", "linear"), scales=E8M0, codes=E2M1X2),
    "nvfp4": Format(16, ("swizzled", "linear"), scales=E4M3, codes=E2M1X2),
    "fp8_block": Format(128, ("column_major", "column_major_aligned", "packed", "linear")),
    "fp8_block_2d": Format(128, ("linear", "column_major", "column_major_aligned"), block_rows=128),
    "fp8_row": Format(None, ("linear",)),
    "fp8_tensor": Format(None, ("linear",), block_rows=None),
}


class Buffer(NamedTuple):
    """What it takes to allocate a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for row-major

    def stacked(self, experts: int) -> "Buffer":
        """One of these for each expert."""
        if self.strides is None:
            return Buffer((experts, *self.shape), None)
        return Buffer((experts, *self.shape), (self.shape[1] * self.strides[1], *self.strides))


def layout_of(format: str, scale_layout: str | None) -> str:
    """Checks both, and fills in the default."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(unknown("format", format, FORMATS, list_all=True))
    layouts = FORMATS[format].layouts
    if scale_layout is not None and scale_layout not in layouts:
        raise ValueError(unknown(f"{format} scale_layout", scale_layout, layouts, list_all=True))
    return scale_layout or layouts[0]


def scale_dtype(format: str, layout: str) -> torch.dtype:
    return torch.int32 if layout == "packed" else FORMATS[format].scales


def scale_count(format: str, rows: int, cols: int) -> tuple[int, int]:
    """How many scales a matrix has, down and across."""
    tall, wide = FORMATS[format].block_rows, FORMATS[format].block
    return 1 if tall is None else ceil_div(rows, tall), 1 if wide is None else ceil_div(cols, wide)


def scales_of(format: str, layout: str, rows: int, cols: int, colwise: bool = False) -> Buffer:
    """The scales of one side of a `rows` x `cols` matrix."""
    down, across = scale_count(format, cols, rows) if colwise else scale_count(format, rows, cols)
    if layout == "swizzled":
        shape = swizzled_shape(down, across)
        return Buffer((math.prod(shape),) if colwise else shape, None)
    if layout == "linear":
        return Buffer((down, across), None)
    pitch = down if layout == "column_major" else ceil_div(down, 4) * 4
    return Buffer((down, ceil_div(across, 4) if layout == "packed" else across), (1, pitch))


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    """Padded to whole tiles of 128 rows by 4 blocks."""
    return ceil_div(rows, 128) * 128, ceil_div(blocks, 4) * 4


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
