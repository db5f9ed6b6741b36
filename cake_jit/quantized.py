"""What a quantizer returns."""

from typing import NamedTuple

from torch import Tensor


class Quantized(NamedTuple):
    """A matrix quantized along its rows, its columns or both. A disabled side is zero-size."""

    row_output: Tensor
    col_output: Tensor
    row_scales: Tensor
    col_scales: Tensor
