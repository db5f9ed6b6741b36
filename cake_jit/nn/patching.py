"""Puts the kernels into an existing model, and takes them out. See docs/patching.md."""

from collections.abc import Callable

from torch import nn

from cake_jit.errors import Refusal
from cake_jit.nn import (
    attention,
    causal_lm,
    group_norm,
    linear,
    released,
    residual,
    routers,
    ungated,
    weighted_inputs,
)
from cake_jit.nn import embedding as lookup
from cake_jit.nn import experts as stacked_experts
from cake_jit.nn import mlp as gated_mlp
from cake_jit.nn import norm as rms_norm
from cake_jit.nn.base import Plan
from cake_jit.nn.context import Context
from cake_jit.nn.fallbacks import Fallbacks, Reporter
from cake_jit.nn.fp8 import experts as fp8_experts
from cake_jit.nn.fp8 import linear as fp8_linear
from cake_jit.nn.fp8 import mlp as fp8_mlp
from cake_jit.nn.fp8 import norms as fp8_norms
from cake_jit.nn.hub import keep_beside_hub_kernels
from cake_jit.nn.install import install, lifted, patches_of, uninstall
from cake_jit.nn.isolation import in_own_thread
from cake_jit.nn.options import Options
from cake_jit.nn.report import PatchReport
from cake_jit.ops.arguments import expect_flags

# Returns None for a module of another kind, and raises Refusal for one that only looks the part.
Recognizer = Callable[[nn.Module, Context], Plan | None]


def patch(
    model: nn.Module,
    *,
    mlp: bool,
    norm: bool,
    rope: bool,
    experts: bool,
    embedding: bool | None,
    fp8_weights: bool,
    loss: bool,
    reproducible: bool,
    precision: str,
    recompute: bool,
    match_eager: bool,
    strict: bool,
) -> PatchReport:
    """`cake_jit.patch` of a module, which says what the keywords mean."""
    _expect_module(model)
    if embedding is None:
        embedding = mlp and norm
    expect_flags(mlp=mlp, norm=norm, rope=rope, experts=experts, embedding=embedding, loss=loss)
    expect_flags(fp8_weights=fp8_weights, reproducible=reproducible, strict=strict)
    options = Options(precision, recompute, match_eager)
    if reproducible:
        _expect_inference(loss, options)
    fuses_experts = mlp and experts
    wanted: dict[Recognizer, bool] = {
        causal_lm.recognize: loss,
        attention.recognize: rope,
        fp8_mlp.recognize: mlp and fp8_weights,
        gated_mlp.recognize: mlp,
        weighted_inputs.recognize: fuses_experts,
        routers.recognize: fuses_experts,
        fp8_experts.recognize: fuses_experts and fp8_weights,
        stacked_experts.recognize: mlp,
        ungated.recognize: mlp,
        lookup.recognize: embedding,
        group_norm.recognize: norm,
        rms_norm.recognize: norm,
        fp8_norms.recognize: norm and fp8_weights,
        residual.recognize: norm,
        residual.recognize_stack: norm,
        linear.recognize: reproducible,
        fp8_linear.recognize: fp8_weights,
    }
    recognizers = [each for each, is_wanted in wanted.items() if is_wanted]
    modules = dict(model.named_modules())

    # Nothing changes until all is known, so that an error leaves the model as it was.
    with lifted([each for each in modules.values() if _has_transient_patch(each)]):
        plans, skipped = in_own_thread(
            lambda: _recognize(Context(model, options, fuses_experts), recognizers)
        )
    fallbacks = Fallbacks(strict)
    for name, plan in plans.items():
        if plan.dropped is not None:
            Reporter(name, fallbacks).fall_back(*plan.dropped)
    if loss and not any(causal_lm.is_candidate(modules[name]) for name in plans):
        name = next((name for name in skipped if causal_lm.is_candidate(modules[name])), "")
        cause = skipped.setdefault(name, "loss=True found no model with labels and a loss_function")
        Reporter(name, fallbacks).fall_back(cause, "it runs without loss=True")

    for name, module in modules.items():
        for method, earlier in patches_of(module).items():
            if earlier.is_transient or name in skipped:  # which has changed since an earlier call
                uninstall(module, method)
    for name, plan in plans.items():
        for module, each in plan.patches:
            each.name, each.fallbacks = name, fallbacks
            install(module, each)
    for module in modules.values():
        keep_beside_hub_kernels(module)
    patched = {name: plan.how for name, plan in plans.items()}
    return PatchReport(patched, skipped, fallbacks.by_module)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, wherever in `model` it was applied."""
    _expect_module(model)
    for module in model.modules():
        for method in patches_of(module):
            uninstall(module, method)
        vars(module).pop(released.ATTRIBUTE, None)


def _recognize(
    context: Context, recognizers: list[Recognizer]
) -> tuple[dict[str, Plan], dict[str, str]]:
    """The plans, and why other modules have none, by name."""
    plans, skipped = {}, {}
    # Children first, since how an MLP runs depends on what becomes of its layers.
    for name, module in reversed(list(context.model.named_modules())):
        try:
            plan = next(filter(None, (each(module, context) for each in recognizers)), None)
        except Refusal as refusal:
            skipped[name] = str(refusal)
            continue
        if plan is not None:
            plans[name] = plan
            context.planned[module] = plan
            if plan.covers is not None:
                skipped.pop(f"{name}.{plan.covers}".lstrip("."), None)
    return dict(reversed(plans.items())), dict(reversed(skipped.items()))


def _has_transient_patch(module: nn.Module) -> bool:
    return any(each.is_transient for each in patches_of(module).values())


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
                "it has its own 16-bit GEMMs, and no gradients"
            )


def _expect_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
