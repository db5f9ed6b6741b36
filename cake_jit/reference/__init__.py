"""The ops in plain PyTorch: the contract that the kernels are tested against, byte for byte."""

from cake_jit.reference.gated_act import (
    silu_and_mul_mxfp8_quantize,
    silu_and_mul_mxfp8_quantize_backward,
    swiglu,
    swiglu_backward,
)

__all__ = [
    "silu_and_mul_mxfp8_quantize",
    "silu_and_mul_mxfp8_quantize_backward",
    "swiglu",
    "swiglu_backward",
]
