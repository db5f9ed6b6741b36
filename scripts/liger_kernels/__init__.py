"""Liger's 31 kernels, under its own names, each with the same work in cake_jit and in PyTorch."""

from liger_kernels import attention, layers, losses, post_training

KERNELS = layers.KERNELS | attention.KERNELS | losses.KERNELS | post_training.KERNELS
