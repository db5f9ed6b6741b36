"""Losses for post-training, as float32 scalars. See docs/post-training.md.

All but `distillation` take what `token_log_probs` or `linear_log_probs` returns as `log_probs`,
`[batch, length]`, and a `mask` of the tokens that count. A batch of pairs has all the chosen
sequences first, and then the rejected ones in the same order.
"""

from cake_jit.losses.policy import grpo
from cake_jit.losses.preferences import cpo, dpo, kto, orpo, simpo
from cake_jit.losses.teachers import distillation

__all__ = ["cpo", "distillation", "dpo", "grpo", "kto", "orpo", "simpo"]
