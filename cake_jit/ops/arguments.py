"""Checks that must pass before outputs can be allocated. The binding makes the rest."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.scalars import as_number

# The dtypes that kernels compute on, each with its value of the option `dtype`.
FLOATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def expect_tensor(name: str, value: object, *dtypes: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        wanted = " or ".join(map(_dtype_name, dtypes))
        raise TypeError(f"{name} must have dtype {wanted}, got {_dtype_name(value.dtype)}")
    if value.layout is not torch.strided or value.is_nested:
        got = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {got}")
    return value


def expect_supported_device(name: str, tensor: Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or an NVIDIA GPU, got {tensor.device}")


def expect_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def expect_like(name: str, value: object, like: Tensor, shape: Sequence[int]) -> None:
    """A tensor of `shape`, with the dtype and device of `like`."""
    tensor = expect_tensor(name, value, like.dtype)
    expect_device(name, tensor, like.device)
    if tensor.shape != tuple(shape):
        raise refuse_shape(name, tensor, f"shape {list(shape)}")


def expect_number(name: str, value: object, low: float, high: float) -> float:
    number = as_number(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, got {number}")
    return number


def expect_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value not in (False, True):
            raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def refuse_shape(name: str, tensor: Tensor, must: str) -> ValueError:
    return ValueError(f"{name} must have {must}, got shape {list(tensor.shape)}")


def as_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are dense and evenly spaced, else a copy."""
    if tensor.is_neg():
        return tensor.resolve_neg().contiguous()
    if tensor.is_contiguous():
        return tensor
    levels = row_levels(tensor)
    even = not levels or (len(levels) == 1 and levels[0][1] < 2**32)
    return tensor if even and tensor.stride(-1) == 1 else tensor.contiguous()


def row_levels(tensor: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each leading dimension, with those that can be flattened merged."""
    levels: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False):
        if size > 1 and levels and levels[-1][1] == size * stride:
            levels[-1] = (levels[-1][0] * size, stride)
        elif size > 1:
            levels.append((size, stride))
    return levels


def as_matrix(tensor: Tensor) -> Tensor:
    """With its leading dimensions flattened: a view, if its rows are evenly spaced."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def any_requires_grad(*tensors: object) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator would show in the host time
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def autocast(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Casts as autocast would for a matrix product on the first tensor's device."""
    kind = "cuda" if getattr(tensors[0], "is_cuda", False) else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
