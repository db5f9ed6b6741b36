"""The forms that a patched model will run, worked out without running it."""

import torch
from torch import nn

from cake_jit.formats import E4M3
from cake_jit.nn.base import Expected
from cake_jit.nn.fp8.weights import SCALES
from cake_jit.nn.install import patches_of
from cake_jit.ops.arguments import FLOATS, dtype_named, expect_flags
from cake_jit.routing.usage import Use


def uses_by_device(
    model: nn.Module, autocast: torch.dtype | str | None, backward: bool | None
) -> dict[torch.device, list[Use]]:
    """The arguments are `warmup`'s. A module with no weights goes by the nearest that has some."""
    if backward is None:
        backward = any(each.requires_grad for each in model.parameters())
    expect_flags(backward=backward)
    if autocast is not None and autocast not in FLOATS:
        autocast = dtype_named(autocast)
    assert not isinstance(autocast, str)
    found: dict[torch.device, list[Use]] = {}

    def visit(module: nn.Module, like: torch.Tensor | None) -> None:
        weights = _weights(module)
        if like is None or any(each.dim() > 1 for each in weights):
            like = max(weights, key=torch.Tensor.dim, default=like)
        codes = [each for each in module.parameters() if each.dtype == E4M3]
        if codes and (like is None or like.device != codes[0].device):
            dtype = torch.bfloat16 if like is None else like.dtype
            like = torch.empty(0, dtype=dtype, device=codes[0].device)
        if like is not None:
            dtypes = tuple(dict.fromkeys([like.dtype, autocast or like.dtype]))
            plan = Expected(like.device, dtypes, autocast is not None, backward)
            uses = [use for each in patches_of(module).values() for use in each.uses(module, plan)]
            if hasattr(module, "_cake_jit_uses"):
                uses += module._cake_jit_uses(plan)  # type: ignore[operator]
            known = found.setdefault(like.device, [])
            known += [use for i, use in enumerate(uses) if use not in known and use not in uses[:i]]
        for child in module.children():
            visit(child, like)

    visit(model, None)
    if not any(found.values()):
        raise ValueError("model has no module that runs cake_jit's kernels; patch it first")
    return {device: uses for device, uses in found.items() if uses}


def _weights(module: nn.Module) -> list[torch.Tensor]:
    """Those that show the dtype of activations, as an FP8 weight and its scales do not."""
    named = module.named_parameters()
    return [each for name, each in named if each.dtype in FLOATS and not name.endswith(SCALES)]
