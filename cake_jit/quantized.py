"""What a quantizer returns, and the shapes of its MXFP8 scales."""

from typing import NamedTuple

from torch import Tensor

BLOCK = 32


class Quantized(NamedTuple):
    """A matrix quantized along its rows, its columns or both. A disabled side is zero-size."""

    row_output: Tensor
    col_output: Tensor
    row_scales: Tensor
    col_scales: Tensor


def swizzled_shape(rows: int, cols: int) -> tuple[int, int]:
    """The scales of a `rows` x `cols` matrix, padded to whole tiles of 128 rows by 4 blocks."""
    return (rows + 127) // 128 * 128, (cols + 127) // 128 * 4
