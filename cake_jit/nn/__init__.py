"""Modules that run on cake_jit's kernels. `cake_jit.patch` brings the same to an existing model."""

from cake_jit.nn.modules import GatedMLP, LayerNorm, RMSNorm

__all__ = ["GatedMLP", "LayerNorm", "RMSNorm"]
