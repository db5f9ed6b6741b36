"""A linear layer that gives the same bits on every GPU, at every batch size, and on the CPU."""

import torch
from torch import Tensor

from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.autograd import refuse_tangents
from cake_jit.ops.launch import Launch, Output
from cake_jit.ops.op import Op
from cake_jit.ops.traced import Schema
from cake_jit.ops.views import rows_of


def reproducible_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in FP32, in an order that depends on K alone. It is for inference.

    Args:
        x: BF16, FP16 or FP32 `[..., K]`.
        weight: BF16 or FP16 `[N, K]`.
        bias: BF16, FP16 or FP32 `[N]`.

    Returns:
        float32 `[..., N]`. docs/reproducible.md defines every bit.
    """
    refuse_tangents("reproducible_linear", (x, weight, bias))
    if check.any_requires_grad(x, weight, bias):
        LINEAR.plan((x, weight, bias))  # a bad argument is named first
        raise ValueError(
            "reproducible_linear has no gradient, but a tensor requires one; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )
    return LINEAR(x, weight, bias)[0]


def _plan(x: Tensor, weight: Tensor, bias: Tensor | None) -> Launch:
    check.expect_rows("x", x)
    check.expect_tensor("weight", weight, torch.bfloat16, torch.float16)
    check.expect_device("weight", weight, x.device)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise check.refuse_shape("weight", weight, f"shape [N, {x.shape[-1]}]")
    if bias is not None:
        check.expect_like("bias", bias, x, weight.shape[:1], *FLOATS)
    options = {"dtype": FLOATS[x.dtype], "weight_dtype": FLOATS[weight.dtype]}
    out = Output("out", (*x.shape[:-1], weight.shape[0]), torch.float32)
    return Launch("reproducible_linear.tiled", rows_of(x), options, (), [out])


LINEAR = Op(
    "reproducible_linear", _plan, strided={"x": 1, "weight": 1}, schema=Schema(returns="Tensor")
)
