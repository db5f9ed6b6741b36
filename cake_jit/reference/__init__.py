"""The ops in plain PyTorch: the contract that the kernels are tested against."""

from cake_jit.reference.gated import (
    gated_act,
    gated_act_backward,
    gated_act_quantize,
    gated_act_quantize_backward,
    quantize,
    silu_and_mul_mxfp8_quantize,
    silu_and_mul_mxfp8_quantize_backward,
)
from cake_jit.reference.losses import cross_entropy, linear_cross_entropy
from cake_jit.reference.mlp import gated_mlp
from cake_jit.reference.norms import (
    add_rms_norm,
    add_rms_norm_quantize,
    rms_norm,
    rms_norm_quantize,
)
from cake_jit.reference.reproducible import reproducible_linear

__all__ = [
    "add_rms_norm",
    "add_rms_norm_quantize",
    "cross_entropy",
    "gated_act",
    "gated_act_backward",
    "gated_act_quantize",
    "gated_act_quantize_backward",
    "gated_mlp",
    "linear_cross_entropy",
    "quantize",
    "reproducible_linear",
    "rms_norm",
    "rms_norm_quantize",
    "silu_and_mul_mxfp8_quantize",
    "silu_and_mul_mxfp8_quantize_backward",
]
