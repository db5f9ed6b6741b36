"""Cross-entropy and the divergences, from logits or with the last layer."""

import functools
import math

import torch
from torch.nn import functional as F

import cake_jit
from cake_jit.families.cross_entropy import peers as cross_entropy_peers
from cake_jit.families.cross_entropy import workloads as cross_entropy_workloads
from cake_jit.ops.benchmark import external
from liger_kernels.kernel import CLASSES, HIDDEN, LOSS_TOKENS, Kernel, functional, inputs_of

_TEACHER = ["teacher_hidden", "teacher_weight"]


def _logits(normal, *shape):
    logits = normal(*shape)
    return {"logits": logits, "target": torch.randint(shape[-1], shape[:-1], device=logits.device)}


def _eager_cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target)


def _eager_token_losses(logits, target):
    losses = F.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="none")
    return losses.view_as(target)


def _eager_divergence(kind, student, teacher):
    student, teacher = student.float(), teacher.float()
    if kind == "cosine":
        return 1 - F.cosine_similarity(student, teacher, -1).mean()
    if kind == "tvd":
        return (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1).mean() / 2
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    if kind == "kl":
        return kl(log_q, log_p)
    log_m = torch.logaddexp(log_q, log_p) - math.log(2)
    return (kl(log_m, log_p) + kl(log_m, log_q)) / 2


def _divergence(kind, liger, softmax):
    """We and PyTorch start from logits, and Liger from what `softmax` makes of them."""
    return Kernel(
        lambda normal, *shape: {"student": normal(*shape), "teacher": normal(*shape)},
        (LOSS_TOKENS, CLASSES),
        (8, 64),
        ours=functools.partial(cake_jit.divergence, kind=kind, reduction="mean"),
        eager=functools.partial(_eager_divergence, kind),
        liger=liger,
        constants=["teacher"],
        dtype=torch.float32,
        for_liger=lambda **logits: {name: softmax(each, -1) for name, each in logits.items()},
        unchecked=["student"],
        others={"Softmax, then Liger": lambda *both: liger(*(softmax(x, -1) for x in both))},
        note="Liger runs no softmax, and we run two.",
        rounds=8,
    )


def _heads(normal, tokens, student_width, teacher_width, classes):
    inputs = {}
    for model, width in ("student", student_width), ("teacher", teacher_width):
        inputs[f"{model}_hidden"] = normal(tokens, width)
        inputs[f"{model}_weight"] = normal(classes, width).mul_(width**-0.5)
    return inputs


def _labelled_heads(normal, tokens, *sizes):
    inputs = _heads(normal, tokens, *sizes)
    device = inputs["student_hidden"].device
    return inputs | {"target": torch.randint(sizes[-1], (tokens,), device=device)}


def _eager_linear_jsd(student_hidden, student_weight, *teacher):
    return _eager_divergence("jsd", F.linear(student_hidden, student_weight), F.linear(*teacher))


def _distillation(kind, module, **settings):
    """As in Liger's benchmark, the student is half as wide, and its cross-entropy counts too."""

    def eager(student_hidden, student_weight, teacher_hidden, teacher_weight, target):
        student = F.linear(student_hidden, student_weight)
        teacher = F.linear(teacher_hidden, teacher_weight)
        return _eager_divergence(kind, student, teacher) + _eager_cross_entropy(student, target)

    make = external(f"liger_kernel.chunked_loss:{module}")
    return Kernel(
        _labelled_heads,
        (LOSS_TOKENS, HIDDEN // 2, HIDDEN, CLASSES),
        (8, 16, 32, 64),
        ours=functools.partial(cake_jit.losses.distillation, kind=kind, nll_weight=1.0),
        eager=eager,
        liger=lambda *inputs: make(weight_hard_loss=1.0, weight_soft_loss=1.0, **settings)(*inputs),
        constants=_TEACHER,
        rounds=8,
    )


KERNELS = {
    "cross_entropy": Kernel(
        _logits,
        (LOSS_TOKENS, CLASSES),
        (8, 64),
        ours=functools.partial(cake_jit.cross_entropy, inplace=True),  # as Liger's always is
        eager=_eager_cross_entropy,
        liger=cross_entropy_peers.IN_PLACE["Liger"],
        dtype=torch.float32,
        rounds=10,
    ),
    "megatron_cross_entropy": Kernel(
        _logits,
        (2048, 4, 131072),
        (4, 2, 64),
        ours=functools.partial(cake_jit.cross_entropy, reduction="none"),
        eager=_eager_token_losses,
        liger=lambda *inputs: external("liger_kernel.megatron:LigerMegatronCrossEntropy")()(
            *inputs
        ),
        rounds=8,
    ),
    "fused_linear_cross_entropy": Kernel(
        inputs_of(cross_entropy_workloads, cake_jit.linear_cross_entropy),
        (LOSS_TOKENS, HIDDEN, CLASSES),
        (8, 32, 64),
        ours=cake_jit.linear_cross_entropy,
        eager=cross_entropy_peers.LINEAR["eager"],
        liger=cross_entropy_peers.LINEAR["Liger"],
        others={"Liger CuTe": cross_entropy_peers.LINEAR["Liger CuTe"]},
        rounds=10,
    ),
    "kl_div": _divergence(
        "kl",
        functools.partial(functional("kl_div"), reduction="batchmean", log_target=True),
        torch.log_softmax,
    ),
    "jsd": _divergence("jsd", functional("jsd"), torch.log_softmax),
    "tvd": _divergence(
        "tvd", functools.partial(functional("tvd"), reduction="batchmean"), torch.softmax
    ),
    "fused_linear_jsd": Kernel(
        lambda normal, tokens, width, classes: _heads(normal, tokens, width, width, classes),
        (LOSS_TOKENS, HIDDEN, CLASSES),
        (8, 32, 64),
        ours=functools.partial(cake_jit.linear_divergence, kind="jsd", reduction="mean"),
        eager=_eager_linear_jsd,
        liger=functional("fused_linear_jsd"),
        constants=_TEACHER,
        rounds=8,
    ),
    "distill_jsd_loss": _distillation("jsd", "LigerFusedLinearJSDLoss"),
    "distill_cosine_loss": _distillation(
        "cosine", "LigerFusedLinearCosineSimilarityLoss", beta=1.0
    ),
}
