"""Puts the kernels into an existing model, and takes them out. See docs/patching.md."""

from collections.abc import Callable

from torch import nn

from cake_jit.nn.experts import recognize as recognize_experts
from cake_jit.nn.install import Plan, install, uninstall
from cake_jit.nn.mlp import recognize as recognize_mlp
from cake_jit.nn.options import Options, expect_flags
from cake_jit.nn.probe import Refusal
from cake_jit.nn.report import PatchReport

# Returns None for a module of another kind, and raises Refusal for one that only looks the part.
Recognizer = Callable[[nn.Module, Options], Plan | None]


def patch(
    model: nn.Module,
    *,
    mlp: bool = True,
    precision: str = "native",
    recompute: bool = False,
    match_eager: bool = True,
) -> PatchReport:
    """Makes `model` run on cake_jit's kernels, in place. A second call changes the settings.

    Args:
        model: Any module, on any device. Its weights are neither read nor changed.
        mlp: Patch gated MLPs, and the activation of gated experts.
        precision: `"native"`, or `"fp8"` for the products of the MLPs.
        recompute: Keep only an MLP's input for backward.
        match_eager: Round inside the activation wherever eager PyTorch would, rather than once.
    """
    _expect_module(model)
    expect_flags(mlp=mlp)
    options = Options(precision, recompute, match_eager)
    recognizers: list[Recognizer] = [recognize_mlp, recognize_experts] if mlp else []

    report = PatchReport()
    for name, module in model.named_modules():
        try:
            plan = next(filter(None, (each(module, options) for each in recognizers)), None)
        except Refusal as refusal:
            uninstall(module)  # it may have changed since an earlier call
            report.skipped[name] = str(refusal)
            continue
        if plan is not None:
            install(module, plan)
            report.patched[name] = plan.how
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, wherever in `model` it was applied."""
    _expect_module(model)
    for module in model.modules():
        uninstall(module)


def _expect_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
