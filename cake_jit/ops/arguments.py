"""Checks that must pass before outputs can be allocated. The binding makes the rest."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.scalars import as_number

# The dtypes that kernels compute on, each with its value of the option `dtype`.
FLOATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def dtype_named(name: object) -> torch.dtype:
    for dtype, known in FLOATS.items():
        if name == known:
            return dtype
    raise ValueError(unknown("dtype", name, list(FLOATS.values()), list_all=True))


def expect_tensor(name: str, value: object, *dtypes: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        wanted = " or ".join(dict.fromkeys(map(_dtype_name, dtypes)))
        raise TypeError(f"{name} must have dtype {wanted}, got {_dtype_name(value.dtype)}")
    if value.layout is not torch.strided or value.is_nested:
        got = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {got}")
    return value


def expect_rows(
    name: str, value: object, min_rank: int = 1, dtypes: Sequence[torch.dtype] = tuple(FLOATS)
) -> None:
    """For an op's first tensor, which decides its device."""
    tensor = expect_tensor(name, value, *dtypes)
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise ValueError(f"{name} must be on the CPU or an NVIDIA GPU, got {tensor.device}")
    if tensor.dim() < min_rank:
        dimensions = "1 dimension" if min_rank == 1 else f"{min_rank} dimensions"
        raise refuse_shape(name, tensor, f"at least {dimensions}")


def expect_given(name: str, value: object) -> None:
    if value is None:
        raise TypeError(f"{name} must not be None")


def expect_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def expect_like(
    name: str, value: object, like: Tensor, shape: Sequence[int], *or_dtypes: torch.dtype
) -> None:
    """A tensor of `shape`, with the dtype and device of `like`."""
    tensor = expect_tensor(name, value, like.dtype, *or_dtypes)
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


def any_requires_grad(*tensors: object) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator would show in the host time
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def autocast(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Casts as autocast would for a GEMM on the first tensor's device."""
    kind = "cuda" if getattr(tensors[0], "is_cuda", False) else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors)


def is_certain(condition: "bool | torch.SymBool") -> bool:
    """Whether a condition on sizes holds for all that a traced graph may meet. It adds no guard."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(condition, bool):
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
