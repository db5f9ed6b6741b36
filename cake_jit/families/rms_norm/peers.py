"""How other libraries normalize."""

from typing import Any

import torch
from torch import Tensor

from cake_jit.ops.benchmark import compiled, external
from cake_jit.ops.workload import Function

_liger_rms = external("liger_kernel.ops.rms_norm:LigerRMSNormFunction.apply")
_liger_layer = external("liger_kernel.ops.layer_norm:LigerLayerNormFunction.apply")
_quack_rms = external("quack.rmsnorm:rmsnorm")


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


class _QuackLayerNorm(torch.autograd.Function):
    """QuACK has the two kernels, and no autograd for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        forward = external("quack.rmsnorm:layernorm_fwd")
        if not any(ctx.needs_input_grad):
            return forward(x, weight, bias, 1e-5)
        result, rstd, mean = forward(x, weight, bias, 1e-5, return_rstd=True, return_mean=True)
        ctx.save_for_backward(x, weight, rstd, mean)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, rstd, mean = ctx.saved_tensors
        return external("quack.rmsnorm:layernorm_bwd")(x, weight, grad, rstd, mean, has_bias=True)


RMS_NORM: dict[str, Function] = {
    "QuACK": lambda x, weight: _quack_rms(x, weight),
    "Liger": lambda x, weight: _liger_rms(x, weight, 1e-6),
    "torch.compile": compiled(_rms_norm),
}
LAYER_NORM: dict[str, Function] = {
    "QuACK": _QuackLayerNorm.apply,
    "Liger": lambda x, weight, bias: _liger_layer(x, weight, bias, 1e-5),
}
