"""Liger's divergences, for the benchmarks."""

import functools

import torch
from torch import Tensor

from cake_jit.ops.benchmark import external
from cake_jit.ops.workload import Function

_FUNCTIONAL = "liger_kernel.transformers.functional"


def _kl(student: Tensor, teacher: Tensor) -> object:
    kl_div = external(f"{_FUNCTIONAL}:liger_kl_div")
    return kl_div(student, teacher, reduction="batchmean", log_target=True)


def _fused_linear_jsd(beta: float) -> Function:
    return functools.partial(external(f"{_FUNCTIONAL}:liger_fused_linear_jsd"), jsd_beta=beta)


def _distillation(name: str) -> Function:
    """Its soft loss alone."""
    make = external(f"liger_kernel.chunked_loss:{name}")

    def loss(student_hidden: Tensor, *rest: Tensor) -> object:
        labels = student_hidden.new_zeros(len(student_hidden), dtype=torch.int64)
        return make(weight_hard_loss=0.0, weight_soft_loss=1.0)(student_hidden, *rest, labels)

    return loss


def _of_logits(kernel: Function, softmax: Function) -> dict[str, Function]:
    """Liger's kernels start from probabilities or their logs, so alone they do part of the work."""
    return {
        "softmax, then Liger": lambda *logits: kernel(*(softmax(each, -1) for each in logits)),
        "Liger alone": kernel,
    }


OF_LOGITS = {
    "kl": _of_logits(_kl, torch.log_softmax),
    "jsd": _of_logits(external(f"{_FUNCTIONAL}:liger_jsd"), torch.log_softmax),
    "tvd": _of_logits(external(f"{_FUNCTIONAL}:liger_tvd"), torch.softmax),
}
OF_HEADS = {
    "kl": {"Liger": _fused_linear_jsd(0.0)},
    "jsd": {
        "Liger": _fused_linear_jsd(0.5),
        "Liger chunked": _distillation("LigerFusedLinearJSDLoss"),
    },
    "cosine": {"Liger chunked": _distillation("LigerFusedLinearCosineSimilarityLoss")},
}
