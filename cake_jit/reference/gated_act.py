"""SwiGLU and its gradients. Each step is one FP32 operation, as docs/numerics.md lists them."""

import math

import torch
from torch import Tensor

from cake_jit.quantized import Quantized
from cake_jit.reference import mxfp8


def swiglu(gated_input: Tensor) -> Tensor:
    """silu(gate) * up, rounded once to the input's dtype."""
    gate, up = _halves(gated_input)
    return (gate * _sigmoid(gate) * up).to(gated_input.dtype)


def swiglu_backward(gated_input: Tensor, grad_output: Tensor) -> Tensor:
    """The gradients of gate and of up, side by side, rounded once to the input's dtype."""
    gate, up = _halves(gated_input)
    grad = grad_output.detach().float()
    s = _sigmoid(gate)
    act = gate * s
    slope = _fma(act, 1 - s, s)
    return torch.cat([slope * grad * up, act * grad], dim=-1).to(gated_input.dtype)


def silu_and_mul_mxfp8_quantize(
    gated_input: Tensor, *, rowwise: bool = True, colwise: bool = False
) -> Quantized:
    return mxfp8.quantize(swiglu(gated_input), rowwise=rowwise, colwise=colwise)


def silu_and_mul_mxfp8_quantize_backward(
    gated_input: Tensor, grad_output: Tensor, *, rowwise: bool = True, colwise: bool = False
) -> Quantized:
    gradients = swiglu_backward(gated_input, grad_output)
    return mxfp8.quantize(gradients, rowwise=rowwise, colwise=colwise)


def _halves(gated_input: Tensor) -> tuple[Tensor, Tensor]:
    x, k = gated_input.detach().float(), gated_input.shape[-1] // 2
    return x[..., :k], x[..., k:]


def _sigmoid(gate: Tensor) -> Tensor:
    t = gate * -math.log2(math.e)
    power = t.exp2() if t.is_cuda else t.double().exp2().float()
    return (1 + power).reciprocal()


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b + c with one rounding.

    The product is exact in float64. The sum is rounded to odd, by way of its exact error, so that
    rounding it again to FP32 does no harm.
    """
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    inexact_and_even = (error.abs() > 0) & (total.view(torch.int64) % 2 == 0)
    return torch.where(inexact_and_even, total.nextafter(error * math.inf), total).float()
