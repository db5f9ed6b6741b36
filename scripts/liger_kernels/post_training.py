"""The policy and preference losses with the last layer, which `bench_losses.py` times too."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import cake_jit
from cake_jit import losses
from cake_jit.ops.benchmark import external
from liger_kernels.kernel import CLASSES, HIDDEN, LOSS_TOKENS, Kernel


class Batch(NamedTuple):
    hidden: Tensor
    weight: Tensor
    target: Tensor
    mask: Tensor
    ref_hidden: Tensor
    ref_weight: Tensor
    desirable: Tensor
    kl: Tensor
    advantages: Tensor


def draw(normal, batch, length, width, classes):
    hidden, weight = normal(batch, length, width), normal(classes, width).mul_(width**-0.5)
    with hidden.device:
        return Batch(
            hidden,
            weight,
            target=torch.randint(classes, (batch, length)),
            mask=torch.ones(batch, length, dtype=torch.int64),
            ref_hidden=hidden + 0.25 * normal(batch, length, width),
            ref_weight=weight.clone(),
            desirable=torch.arange(batch) % 2 == 0,
            kl=torch.zeros(1),
            advantages=torch.linspace(-0.25, 0.75, batch),
        )


def fused(hidden, weight, target, recompute=False):
    return cake_jit.linear_log_probs(hidden, weight, target, recompute=recompute).log_probs


def eager(hidden, weight, target):
    logits = F.linear(hidden, weight).flatten(0, 1).float()
    return -F.cross_entropy(logits, target.flatten(), reduction="none").view_as(target)


def loss(name, batch, log_probs=fused, ref_log_probs=fused):
    """As in Liger's calls, the reference's head is part of the time."""
    policy = log_probs(batch.hidden, batch.weight, batch.target)
    if name in ("orpo", "cpo", "simpo"):
        return getattr(losses, name)(policy, batch.mask)
    ref = ref_log_probs(batch.ref_hidden, batch.ref_weight, batch.target)
    if name == "dpo":
        return losses.dpo(policy, ref, batch.mask)
    if name == "kto":
        return losses.kto(policy, ref, batch.mask, batch.desirable, kl=batch.kl)
    return losses.grpo(
        policy, batch.advantages, batch.mask, ref_log_probs=ref, kind="dapo", beta=0.04
    )


def liger_loss(name, batch, compiled=True):
    def make(kind, **settings):
        module = external(f"liger_kernel.chunked_loss:LigerFusedLinear{kind}Loss")
        return module(compiled=compiled, **settings)

    hidden, weight, target, mask = batch[:4]
    ref = {"ref_input": batch.ref_hidden, "ref_weight": batch.ref_weight}
    calls = {
        "dpo": lambda: make("DPO")(weight, hidden, target, **ref),
        "kto": lambda: make("KTO", use_ref_model=True)(
            hidden, weight, target, preference_labels=batch.desirable, kl=batch.kl, **ref
        ),
        "orpo": lambda: make("ORPO")(weight, hidden, target),
        "cpo": lambda: make("CPO")(weight, hidden, target),
        "simpo": lambda: make("SimPO", beta=2.0, compute_nll_loss=False)(weight, hidden, target),
        "grpo": lambda: make("GRPO", use_bias_correction_kl=True)(
            hidden, weight, target, mask, batch.advantages, **ref
        ),
    }
    return calls[name]()[0]


def _kernel(name, length=1024, width=HIDDEN):
    def of_inputs(function):
        return lambda *inputs: function(name, Batch(*inputs))

    return Kernel(
        lambda normal, *shape: draw(normal, *shape)._asdict(),
        (LOSS_TOKENS // length, length, width, CLASSES),
        (4, 8, 32, 64),
        ours=of_inputs(loss),
        eager=of_inputs(functools.partial(loss, log_probs=eager, ref_log_probs=eager)),
        liger=of_inputs(liger_loss),
        constants=["ref_hidden", "ref_weight", "kl", "advantages"],
        rounds=8,
    )


KERNELS = {
    "fused_linear_grpo_loss": _kernel("grpo"),
    "kto_loss": _kernel("kto", length=512, width=1024),
    "fused_linear_simpo_loss": _kernel("simpo"),
    "fused_linear_orpo_loss": _kernel("orpo"),
    "fused_linear_cpo_loss": _kernel("cpo"),
}
