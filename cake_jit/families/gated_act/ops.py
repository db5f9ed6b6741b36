"""Importing this registers all of the family's torch ops."""

from cake_jit.families.gated_act import op, ungated  # noqa: F401
