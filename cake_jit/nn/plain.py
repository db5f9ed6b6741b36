"""Which tensors a kernel may take, and which modules need not be called.

Hooks, adapters and shards come and go after patching, so these are asked at every call.
"""

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as every_module

from cake_jit.ops.arguments import FLOATS

_PLAIN = (Tensor, nn.Parameter, FakeTensor)


def suits_kernels(x: Tensor) -> bool:
    """Whether there are kernels for its dtype and device."""
    return x.dtype in FLOATS and (x.is_cuda or x.is_cpu) and not x.is_nested


def is_plain_tensor(x: Tensor) -> bool:
    """A subclass, such as a DTensor or a quantized weight, has its own idea of each op."""
    return type(x) in _PLAIN and suits_kernels(x)


def is_hooked(module: nn.Module) -> bool:
    """accelerate hooks a module by replacing its `forward`."""
    return has_hooks(module) or "forward" in module.__dict__


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_linear(layer: nn.Module | None) -> bool:
    """Adapters and quantized layers state their sizes too."""
    return all(
        isinstance(getattr(layer, size, None), int) for size in ("in_features", "out_features")
    )


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling it is `F.linear` on ordinary tensors, and nothing more."""
    return type(layer) is nn.Linear and not is_hooked(layer) and has_plain_weights(layer)


def has_plain_weights(layer: nn.Linear) -> bool:
    bias = layer.bias
    return type(layer.weight) in _PLAIN and (bias is None or type(bias) in _PLAIN)


class Bypassed:
    """The children, such as an activation, that a fused method no longer calls."""

    def __init__(self, module: nn.Module, called: tuple[str | None, ...] = ()) -> None:
        self.children = [pair for pair in module.named_children() if pair[0] not in called]

    def are_unchanged(self, module: nn.Module) -> bool:
        """If one was hooked or exchanged, the module's own method has to run."""
        for name, child in self.children:
            if module._modules.get(name) is not child or is_hooked(child):
                return False
        return True
