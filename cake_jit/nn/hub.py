"""Keeps the patches beside transformers' `use_kernels`.

That sets or removes the `forward` of every layer that the hub could serve, at each `train()` and
`eval()`. So the patches step aside while it does, and then go on top of what it left.
"""

from typing import Any

from torch import nn

from cake_jit.nn.base import Patch
from cake_jit.nn.install import install, lifted, patches_of


class _AroundKernelize(Patch):
    def __init__(self, method: str) -> None:
        super().__init__()
        self.method = method

    def call(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with lifted(_patched_hub_layers(model)):
            return self.original(model, *args, **kwargs)


def keep_beside_hub_kernels(module: nn.Module) -> None:
    for method in ("set_use_kernels", "reset_kernels"):
        if hasattr(type(module), method) and _patched_hub_layers(module):
            install(module, _AroundKernelize(method))


def _patched_hub_layers(model: nn.Module) -> list[nn.Module]:
    return [
        each
        for each in model.modules()
        if hasattr(type(each), "kernel_layer_name") and "forward" in patches_of(each)
    ]
