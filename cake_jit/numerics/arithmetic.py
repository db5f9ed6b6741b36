"""FP32 operations whose rounding or order PyTorch does not promise."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def sum_pairwise(terms: Tensor) -> Tensor:
    """Adds neighbours, then neighbouring sums, and so on, to `[..., 1]`. A zero sum is +0."""
    terms = pad(terms, (0, (1 << terms.shape[-1].bit_length()) - terms.shape[-1]))
    while terms.shape[-1] > 1:
        terms = terms[..., ::2] + terms[..., 1::2]
    return terms


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """a * b + c with one rounding.

    The product is exact in float64. The sum is rounded to odd, by way of its exact error, so that
    rounding it again to FP32 does no harm.
    """
    factor, addend = ((x if isinstance(x, Tensor) else a.new_full([], x)).double() for x in (b, c))
    product = a.double() * factor
    total = product + addend
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    inexact_and_even = (error.abs() > 0) & (total.view(torch.int64) % 2 == 0)
    return torch.where(inexact_and_even, total.nextafter(error * math.inf), total).float()
