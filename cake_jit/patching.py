"""`patch` and `unpatch`, of a model or of a trainer."""

import sys
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from cake_jit.nn import patching as of_models
from cake_jit.nn.report import PatchReport
from cake_jit.ops.arguments import expect_flags

if TYPE_CHECKING:
    from transformers import Trainer


def patch(
    model: "nn.Module | Trainer",
    *,
    mlp: bool = True,
    norm: bool = True,
    rope: bool = True,
    experts: bool = True,
    embedding: bool | None = None,
    fp8_weights: bool = True,
    loss: bool = False,
    reproducible: bool = False,
    precision: str = "native",
    recompute: bool = False,
    match_eager: bool = True,
    strict: bool = False,
) -> PatchReport:
    """Makes `model` run on cake_jit's kernels, in place. A second call changes the settings.

    Args:
        model: Any module, on any device. Its weights are neither read nor changed. Or a trainer of
            transformers or TRL, whose reference and teacher models are then patched too.
        mlp: Patch gated MLPs, the activations of other MLPs, and experts.
        norm: Patch RMSNorms, LayerNorms and GroupNorms, and join residual additions to norms.
        rope: Patch attention's rotary embedding, together with any norms of Q and K.
        experts: With `mlp`, fuse the whole of a layer of experts and its router, rather than just
            their activation.
        embedding: Patch `nn.Embedding`, for the calls that train it on a GPU. By default it is on
            unless `mlp` or `norm` is off, so a call that picks some parts gets only those.
        fp8_weights: Run the layers of an FP8 checkpoint on our GEMMs, and not on the hub's.
        loss: In training mode, compute a causal language model's loss without its logits. The
            output's `logits` is then None. In TRL's trainers, take the place of TRL's own head.
        reproducible: Run linear layers on `reproducible_linear`, which is for inference.
        precision: `"native"`, or `"fp8"` for the GEMMs of MLPs and experts.
        recompute: Keep only an MLP's input for backward.
        match_eager: Round inside the activation wherever eager PyTorch would, rather than once.
        strict: Raise `CakeJitError` in place of any fallback: here if it is already certain, and
            otherwise at the module's call.
    """
    patch_model = partial(
        of_models.patch,
        mlp=mlp,
        norm=norm,
        rope=rope,
        experts=experts,
        embedding=embedding,
        fp8_weights=fp8_weights,
        reproducible=reproducible,
        precision=precision,
        recompute=recompute,
        match_eager=match_eager,
        strict=strict,
    )
    if not _is_trainer(model):
        return patch_model(model, loss=loss)
    from cake_jit.integrations import trainers

    expect_flags(loss=loss, reproducible=reproducible, strict=strict)
    if reproducible:
        raise ValueError("reproducible=True cannot be used with a trainer: it has no gradients")
    return trainers.patch(model, patch_model, loss, strict)


def unpatch(model: "nn.Module | Trainer") -> None:
    """Undoes `patch`, wherever in `model` it was applied."""
    if _is_trainer(model):
        from cake_jit.integrations import trainers

        trainers.restore_loss(model)
        model = trainers.models_of(model)
    of_models.unpatch(model)


def _is_trainer(value: object) -> bool:
    file = sys.modules.get("transformers.trainer")  # which is imported if this is a trainer
    return isinstance(value, getattr(file, "Trainer", ()))
