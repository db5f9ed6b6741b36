"""Puts the kernels into an existing model, and takes them out. See docs/patching.md."""

from collections.abc import Callable

from torch import nn

from cake_jit.nn.causal_lm import is_candidate
from cake_jit.nn.causal_lm import recognize as recognize_causal_lm
from cake_jit.nn.experts import recognize as recognize_experts
from cake_jit.nn.install import Plan, install, installed, uninstall
from cake_jit.nn.linear import ReproducibleForward
from cake_jit.nn.linear import recognize as recognize_linear
from cake_jit.nn.loss import FusedLoss
from cake_jit.nn.mlp import recognize as recognize_mlp
from cake_jit.nn.norm import recognize as recognize_norm
from cake_jit.nn.options import Options
from cake_jit.nn.probe import Refusal
from cake_jit.nn.report import PatchReport
from cake_jit.ops.arguments import expect_flags

# Returns None for a module of another kind, and raises Refusal for one that only looks the part.
Recognizer = Callable[[nn.Module, Options], Plan | None]


def patch(
    model: nn.Module,
    *,
    mlp: bool = True,
    norm: bool = True,
    loss: bool = False,
    reproducible: bool = False,
    precision: str = "native",
    recompute: bool = False,
    match_eager: bool = True,
) -> PatchReport:
    """Makes `model` run on cake_jit's kernels, in place. A second call changes the settings.

    Args:
        model: Any module, on any device. Its weights are neither read nor changed.
        mlp: Patch gated MLPs, and the activation of gated experts.
        norm: Patch RMSNorms.
        loss: In training mode, compute a causal language model's loss without its logits. The
            output's `logits` is then None.
        reproducible: Run linear layers on `reproducible_linear`, which is for inference.
        precision: `"native"`, or `"fp8"` for the products of the MLPs.
        recompute: Keep only an MLP's input for backward.
        match_eager: Round inside the activation wherever eager PyTorch would, rather than once.
    """
    _expect_module(model)
    expect_flags(mlp=mlp, norm=norm, loss=loss, reproducible=reproducible)
    options = Options(precision, recompute, match_eager)
    if reproducible:
        _expect_inference(loss, options)
    wanted: dict[Recognizer, bool] = {
        recognize_causal_lm: loss,
        recognize_mlp: mlp,
        recognize_experts: mlp,
        recognize_norm: norm,
        recognize_linear: reproducible,
    }
    recognizers = [each for each, is_wanted in wanted.items() if is_wanted]

    # Children first, since how an MLP runs depends on what became of its layers.
    modules = list(model.named_modules())
    outcomes = [_patch_one(module, recognizers, options) for _, module in reversed(modules)]
    report = PatchReport()
    for (name, _), outcome in zip(modules, reversed(outcomes), strict=True):
        if isinstance(outcome, Plan):
            report.patched[name] = outcome.how
        elif outcome is not None:
            report.skipped[name] = outcome
    if loss and not any(is_candidate(module) for _, module in modules):
        report.skipped.setdefault("", "loss=True found no model with labels and a loss_function")
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, wherever in `model` it was applied."""
    _expect_module(model)
    for module in model.modules():
        uninstall(module)


def _patch_one(
    module: nn.Module, recognizers: list[Recognizer], options: Options
) -> Plan | str | None:
    """What was installed, or why nothing was."""
    if any(isinstance(each, FusedLoss | ReproducibleForward) for each in installed(module)):
        uninstall(module)  # these change what a call returns, so they last only while asked for
    try:
        plan = next(filter(None, (each(module, options) for each in recognizers)), None)
    except Refusal as refusal:
        uninstall(module)  # it may have changed since an earlier call
        return str(refusal)
    if plan is not None:
        install(module, plan)
    return plan


def _expect_inference(loss: bool, options: Options) -> None:
    conflicts = {
        "loss=True": loss,
        f"precision={options.precision!r}": options.precision != "native",
        "recompute=True": options.recompute,
    }
    for setting, is_given in conflicts.items():
        if is_given:
            raise ValueError(
                f"reproducible=True cannot be used with {setting}: "
                "it has its own 16-bit products, and no gradients"
            )


def _expect_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
