"""`patch` of transformers' `Trainer` and of TRL's trainers. See docs/post-training.md."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from cake_jit.errors import Refusal
from cake_jit.integrations.trl import distillation, head
from cake_jit.nn.fallbacks import Fallbacks, Reporter
from cake_jit.nn.report import PatchReport

LOSS = "loss"  # the report's name for a loss of TRL's, which is not one module's


def patch(
    trainer: Any, patch_model: Callable[..., PatchReport], loss: bool, strict: bool
) -> PatchReport:
    """`patch_model` is `nn.patching.patch`, with all its keywords but `loss`."""
    fallbacks = Fallbacks(strict)
    if cause := _why_left_alone(trainer):
        report = patch_model(nn.Module(), loss=False)  # which checks the keywords
        Reporter("model", fallbacks).fall_back(cause, "the trainer is left as it is")
        return replace(report, skipped={"model": cause}, fallbacks=fallbacks.by_module)
    models = models_of(trainer)
    if not any(each.__module__.startswith("trl.") for each in type(trainer).__mro__):
        return patch_model(models, loss=loss)

    # Nothing changes until all is known, so that an error leaves the trainer as it was.
    cause = _why_not_the_loss(trainer, models) if loss else None
    if cause:
        Reporter(LOSS, fallbacks).fall_back(cause, head.INSTEAD)
    report = patch_model(models, loss=False)
    report.fallbacks.update(fallbacks.by_module)
    fallbacks.by_module = report.fallbacks
    restore_loss(trainer)
    if cause:
        report.skipped[LOSS] = cause
    elif loss and _distills(trainer):
        distillation.install(trainer, Reporter(LOSS, fallbacks))
        report.patched[LOSS] = "linear_divergence"
    elif loss:
        head.install(models, Reporter(LOSS, fallbacks))
        report.patched[LOSS] = f"linear_log_probs, in {' and '.join(_names(models))}"
    return report


def restore_loss(trainer: Any) -> None:
    head.uninstall(models_of(trainer))
    distillation.uninstall(trainer)


def models_of(trainer: Any) -> nn.Module:
    """One module around all whose log-probabilities a loss compares, so that all round alike."""
    models = nn.Module()
    for name in ("model", "ref_model", "teacher_model"):
        if isinstance(model := getattr(trainer, name, None), nn.Module):
            models.add_module(name, model)
    if teachers := getattr(trainer, "teacher_models", None):
        models.add_module("teacher_models", nn.ModuleList(teachers.values()))
    return models


def _why_left_alone(trainer: Any) -> str | None:
    if getattr(trainer, "model_init", None) is not None:
        return "model_init builds another model for each training, and should call patch itself"
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        return (
            "precompute_ref_log_probs has already run the reference, "
            "and a policy that rounds otherwise would be rewarded for it"
        )
    return None


def _why_not_the_loss(trainer: Any, models: nn.Module) -> str | None:
    """It is all the models' heads or none, for the reason that `models_of` gives."""
    if is_deepspeed_zero3_enabled():
        return "ZeRO-3 does not gather the head's weight for backward"
    try:
        if _distills(trainer):
            distillation.confirm(trainer)
        else:
            for model in models.children():
                head.confirm(model)
    except Refusal as refusal:
        return str(refusal)
    return None


def _distills(trainer: Any) -> bool:
    return bool(getattr(trainer, "teacher_models", None))


def _names(models: nn.Module) -> list[str]:
    return [name for name, _ in models.named_children()]
