"""The ops in plain PyTorch: the contract that the kernels are tested against, byte for byte."""

from cake_jit.reference.gated import (
    gated_act,
    gated_act_backward,
    gated_act_quantize,
    gated_act_quantize_backward,
    quantize,
    silu_and_mul_mxfp8_quantize,
    silu_and_mul_mxfp8_quantize_backward,
)
from cake_jit.reference.mlp import gated_mlp

__all__ = [
    "gated_act",
    "gated_act_backward",
    "gated_act_quantize",
    "gated_act_quantize_backward",
    "gated_mlp",
    "quantize",
    "silu_and_mul_mxfp8_quantize",
    "silu_and_mul_mxfp8_quantize_backward",
]
