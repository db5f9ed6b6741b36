"""Patches the layers of a checkpoint whose weights are FP8, in blocks of 128 x 128."""
