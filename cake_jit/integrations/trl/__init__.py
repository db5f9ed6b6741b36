"""Puts the loss kernels under TRL's trainers. See docs/post-training.md.

TRL is never imported here: all that is needed of it is reached through the trainer.
"""
