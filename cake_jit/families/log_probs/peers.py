"""What the benchmarks compare with. Each peer gives log-probabilities and entropies."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cake_jit.ops.benchmark import compiled, external


def _plain(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.float().log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def _trl_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Sequence[Tensor]:
    """With the chunk of classes that TRL's trainers use."""
    head = external("trl.kernels:ChunkedLogProbFunction.apply")
    return tuple(head(hidden, weight, None, target, 1.0, 32768, None, 1.0, ("entropy",))[:2])


def _liger_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    module = "liger_kernel.ops.fused_linear_scaled_cross_entropy"
    head = external(f"{module}:LigerFusedLinearScaledCrossEntropyFunction.apply")
    return head(hidden, weight, target, return_entropy=True)


FROM_LOGITS = {
    "TRL": external("trl.trainer.utils:selective_log_softmax_and_entropy"),
    "torch.compile": compiled(_plain, dynamic=True),
}
LINEAR = {"TRL": _trl_head, "Liger": _liger_head}
