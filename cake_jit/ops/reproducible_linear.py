"""A linear layer that gives the same bits on every GPU, at every batch size, and on the CPU."""

import functools

import torch
from torch import Tensor

from cake_jit.jit.load import Binding
from cake_jit.ops import library
from cake_jit.ops.arguments import (
    FLOATS,
    any_requires_grad,
    as_rows,
    expect_device,
    expect_supported_device,
    expect_tensor,
    refuse_shape,
)
from cake_jit.ops.derivatives import refuse_tangents
from cake_jit.routing.dispatch import load


def reproducible_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in FP32, in an order that depends on K alone. It is for inference.

    Args:
        x: BF16, FP16 or FP32 `[..., K]`.
        weight: BF16 or FP16 `[N, K]`.
        bias: BF16, FP16 or FP32 `[N]`.

    Returns:
        float32 `[..., N]`. docs/reproducible.md defines every bit.
    """
    _check(x, weight, bias)
    refuse_tangents("reproducible_linear", x, weight, bias)
    if any_requires_grad(x, weight, bias):
        raise ValueError(
            "reproducible_linear has no gradient, but a tensor requires one; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )
    result: Tensor = (_run if library.is_direct((x, weight, bias)) else _OP)(x, weight, bias)
    return result


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    expect_supported_device("x", expect_tensor("x", x, *FLOATS))
    expect_device(
        "weight", expect_tensor("weight", weight, torch.bfloat16, torch.float16), x.device
    )
    if x.dim() < 1:
        raise refuse_shape("x", x, "at least 1 dimension")
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise refuse_shape("weight", weight, f"shape [N, {x.shape[-1]}]")
    if bias is not None:
        expect_device("bias", expect_tensor("bias", bias, *FLOATS), x.device)
        if bias.shape != weight.shape[:1]:
            raise refuse_shape("bias", bias, f"shape [{weight.shape[0]}]")


def _new_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cpu:
        torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread
    binding, out = (
        _binding(x.device, x.shape[:-1].numel(), x.dtype, weight.dtype),
        _new_result(x, weight, bias),
    )
    binding(as_rows(x), as_rows(weight), None if bias is None else as_rows(bias), out)
    return out


@functools.lru_cache(4096)
def _binding(
    device: torch.device, tokens: int, dtype: torch.dtype, weight_dtype: torch.dtype
) -> Binding:
    options = {"dtype": FLOATS[dtype], "weight_dtype": FLOATS[weight_dtype]}
    return load("reproducible_linear.tiled", device, tokens, **options)


_OP = library.define(
    "reproducible_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _run, _new_result
)
