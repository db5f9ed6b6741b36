"""The operands of an FP8 GEMM, and the checks that name a bad one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.formats import E4M3, ceil_div
from cake_jit.ops.arguments import (
    FLOATS,
    autocast,
    expect_device,
    expect_rows,
    expect_tensor,
    refuse_shape,
)
from cake_jit.ops.views import rows_of
from cake_jit.quantized import Quantized

BLOCK = 128
DTYPES = {name: dtype for dtype, name in FLOATS.items()}  # a torch op takes the name

Pair = tuple[Tensor, Tensor]


class Weight(NamedTuple):
    """A matrix or a stack of them, with a float32 scale for each block of 128 x 128."""

    codes: Tensor
    scales: Tensor

    def halves(self) -> tuple["Weight", "Weight"]:
        """Gate's rows and up's, which must be whole blocks."""
        codes, scales = self.codes.chunk(2, -2), self.scales.chunk(2, -2)
        return Weight(codes[0], scales[0]), Weight(codes[1], scales[1])


class Tokens(NamedTuple):
    """Codes with a scale for each 128 of a row, or values that are not quantized yet."""

    values: Tensor
    scales: Tensor | None = None


def checked_tokens(
    x: Tensor | Quantized, biases: Sequence[Any], dtype: torch.dtype | None
) -> tuple[Tokens, Sequence[Any], torch.dtype]:
    """x and the biases, cast as autocast asks, and the dtype of the result."""
    if isinstance(x, Quantized):
        _check_quantized(x.row_output, x.row_scales)
        kind = "cuda" if x.row_output.is_cuda else "cpu"
        is_autocast = torch.is_autocast_enabled(kind)
        if dtype is None:
            dtype = torch.get_autocast_dtype(kind) if is_autocast else torch.bfloat16
        elif not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
            raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype!r}")
        if is_autocast:
            biases = [b.to(dtype) if getattr(b, "dtype", None) in FLOATS else b for b in biases]
        return Tokens(x.row_output, x.row_scales), biases, dtype
    values, *biases = autocast((x, *biases))
    expect_rows("x", values)
    if dtype is not None:
        expect_own_dtype(dtype, values)
    return Tokens(values), biases, values.dtype


def expect_own_dtype(dtype: torch.dtype, x: Tensor) -> None:
    """Of `x` after autocast, so that no result has another dtype than was asked for."""
    if dtype != x.dtype:
        raise TypeError(
            f"dtype must be None or x's, {x.dtype}, unless x is a Quantized, got {dtype!r}"
        )


def is_fp8(weight: object) -> bool:
    """Codes without their scales count too, so that the error says what they lack."""
    if isinstance(weight, (tuple, list)):
        return len(weight) > 1
    return getattr(weight, "dtype", None) == E4M3


def checked_weight(name: str, pair: object, rank: int, device: torch.device) -> Weight:
    if isinstance(pair, Quantized):
        raise TypeError(f"{name} must be a pair, such as (row_output, row_scales), got a Quantized")
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        got = type(pair).__name__ + (f" of {len(pair)}" if isinstance(pair, (tuple, list)) else "")
        raise TypeError(f"{name} must be a pair of FP8 codes and their scales, got {got}")
    codes_name, scales_name = f"the codes of {name}", f"the scales of {name}"
    codes = expect_tensor(codes_name, pair[0], E4M3)
    scales = expect_tensor(scales_name, pair[1], torch.float32)
    expect_device(codes_name, codes, device)
    expect_device(scales_name, scales, device)
    if codes.dim() != rank:
        raise refuse_shape(codes_name, codes, f"{rank} dimensions")
    *experts, rows, cols = codes.shape
    shape = (*experts, ceil_div(rows, BLOCK), ceil_div(cols, BLOCK))
    if scales.shape != shape:
        must = f"shape {list(shape)}, one for each block of 128 x 128 codes"
        raise refuse_shape(scales_name, scales, must)
    _refuse_gradient(name, codes, scales)
    return Weight(codes, scales)


def _check_quantized(codes: Tensor, scales: Tensor) -> None:
    expect_rows("x.row_output", codes, min_rank=2, dtypes=(E4M3,))
    expect_tensor("x.row_scales", scales, torch.float32, torch.int32)
    expect_device("x.row_scales", scales, codes.device)
    blocks = ceil_div(codes.shape[-1], BLOCK)
    across = ceil_div(blocks, 4) if scales.dtype == torch.int32 else blocks
    leading = codes.shape[:-1] if scales.dim() == 3 else (rows_of(codes),)  # 3 with `counts`
    if scales.shape != (*leading, across):
        must = f"shape {[*leading, across]}, as format='fp8_block' gives them"
        raise refuse_shape("x.row_scales", scales, must)
    _refuse_gradient("x", codes, scales)


def _refuse_gradient(name: str, codes: Tensor, scales: Tensor) -> None:
    if (codes.requires_grad or scales.requires_grad) and torch.is_grad_enabled():
        part = "codes" if codes.requires_grad else "scales"
        raise ValueError(
            f"the {part} of {name} must not require grad, as FP8 has none; detach them, or use "
            "torch.no_grad()"
        )
