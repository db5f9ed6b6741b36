"""Importing this registers all of the family's torch ops."""

from cake_jit.families.rms_norm import layer_norm, op  # noqa: F401
