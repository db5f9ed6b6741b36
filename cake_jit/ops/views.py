"""Which views a kernel reaches in place.

It takes dense rows with some levels of stride above them: 0 is a contiguous tensor, 1 is evenly
spaced rows, and 2 is evenly spaced groups of those, as the heads in a fused QKV tensor are.
`ANY_STRIDES` is dense rows, wherever they lie.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ANY_STRIDES = 3


def readable(tensor: Tensor, levels: int, outputs: Sequence[Any]) -> Tensor:
    """The tensor, or a copy if the kernel cannot read it while it writes `outputs`."""
    if levels == 0:
        return tensor.resolve_neg().contiguous()
    if levels == ANY_STRIDES and _has_dense_rows(tensor):
        return tensor
    return tensor if levels == 2 and _is_nested(tensor, outputs) else as_rows(tensor)


def is_writable(buffer: Tensor, levels: int, others: Sequence[Any]) -> bool:
    if buffer.is_contiguous():
        return not buffer.is_neg()
    if levels == ANY_STRIDES:
        return _has_dense_rows(buffer)
    if levels < 2 or not _is_nested(buffer, others):
        return as_rows(buffer) is buffer
    (rows, stride), (_, outer_stride) = sorted(_row_levels(buffer), key=lambda level: level[1])
    return stride >= buffer.shape[-1] and outer_stride >= (rows - 1) * stride + buffer.shape[-1]


def as_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are dense and evenly spaced, else a copy."""
    if tensor.is_neg():
        return tensor.resolve_neg().contiguous()
    if tensor.is_contiguous():
        return tensor
    levels = _row_levels(tensor)
    even = not levels or (len(levels) == 1 and levels[0][1] < 2**32)
    return tensor if even and tensor.stride(-1) == 1 else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if it is contiguous and starts at a multiple of 16 bytes, else a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_matrix(tensor: Tensor) -> Tensor:
    """With its leading dimensions flattened: a view, if its rows are evenly spaced."""
    return tensor if tensor.dim() == 2 else tensor.reshape(rows_of(tensor), tensor.shape[-1])


def rows_of(tensor: Tensor) -> int:
    """Unlike `Size.numel`, it leaves a symbolic size symbolic."""
    return math.prod(tensor.shape[:-1])


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 and not tensor.is_neg()


def _row_levels(tensor: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each leading dimension, with those that can be flattened merged."""
    levels: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False):
        if size > 1 and levels and levels[-1][1] == size * stride:
            levels[-1] = (levels[-1][0] * size, stride)
        elif size > 1:
            levels.append((size, stride))
    return levels


def _is_nested(tensor: Tensor, others: Sequence[Any]) -> bool:
    """Whether its rows have two levels of stride, and it is apart from `others` or is one of them.

    A binding would take views that interleave in one buffer for views that overlap.
    """
    if tensor.is_contiguous() or tensor.is_neg() or tensor.stride(-1) != 1:
        return False
    if len(_row_levels(tensor)) != 2:
        return False
    storage = tensor.untyped_storage()
    return not any(
        isinstance(each, Tensor)
        and each.untyped_storage() is storage
        and not each.is_set_to(tensor)
        for each in others
    )
