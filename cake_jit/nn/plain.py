"""Which tensors a kernel may take, and which modules need not be called.

Hooks, adapters and shards come and go after patching, so these are asked at every call. Each
`why_` function returns the cause in the report's words, or None if nothing is in the way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from cake_jit.errors import CakeJitError
from cake_jit.nn import sharding
from cake_jit.nn.install import has_hub_kernel
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing import devices

_PLAIN = (Tensor, nn.Parameter, nn.Buffer, FakeTensor)
_supported: set[torch.device] = set()


def why_no_kernels(x: Tensor) -> str | None:
    """For the dtype and device of `x`, and the kind of derivative that is being taken."""
    if x.dtype not in FLOATS:
        return f"there are no kernels for {x.dtype}"
    if x.is_nested:
        return "there are no kernels for nested tensors"
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "the kernels do not work under torch.func or forward-mode AD"
    return None if x.is_cpu else why_unsupported(x.device)


def why_not_plain(x: Tensor, name: str = "input") -> str | None:
    """A subclass, such as a DTensor or a quantized weight, has its own idea of each op."""
    return why_no_kernels(x) if type(x) in _PLAIN else f"its {name} is a {type(x).__name__}"


def why_subclass(x: Tensor, name: str) -> str | None:
    return None if type(x) in _PLAIN else f"its {name} is a {type(x).__name__}"


def why_not_beside(x: Tensor, name: str) -> str | None:
    """For a tensor that goes with one that has passed `why_not_plain`."""
    if type(x) not in _PLAIN:
        return f"its {name} is a {type(x).__name__}"
    return None if x.dtype in FLOATS else f"there are no kernels for {x.dtype}"


def why_unsupported(device: torch.device) -> str | None:
    if device in _supported:
        return None
    if device.type != "cuda":
        return f"there are no kernels for {device.type} tensors"
    try:
        if torch.cuda.is_available():  # if not, the tensor is a fake one
            devices.target_of(device)
            _supported.add(device)
    except (CakeJitError, ValueError) as error:
        return str(error)
    return None


# As `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo.
vars(why_unsupported)["_dynamo_marked_constant"] = True


def is_hooked(module: nn.Module) -> bool:
    """accelerate hooks a module by replacing its `forward`."""
    if "forward" in module.__dict__ and (
        "_hf_hook" in module.__dict__ or not has_hub_kernel(module)
    ):
        return True
    return has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """ZeRO-3's do not count: they only gather weights, which the patches see to."""
    if module._backward_hooks or module._backward_pre_hooks:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks: list[Callable[..., object]]
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not (sharding.is_under_zero3(module) and all(map(sharding.is_zero3_hook, hooks)))


def why_watched() -> str | None:
    is_watched = (
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
    return "a global hook watches every module" if is_watched else None


def is_linear(layer: nn.Module | None) -> bool:
    """Adapters and quantized layers state their sizes too."""
    return all(
        isinstance(getattr(layer, size, None), int) for size in ("in_features", "out_features")
    )


def why_called(layer: nn.Module, name: str, ahead: bool = False) -> str | None:
    """Why calling the layer is more than `F.linear` on ordinary tensors.

    `ahead` asks before the call, when FSDP2 has yet to gather the weights.
    """
    if type(layer) is not nn.Linear:
        return f"its {name} is a {type(layer).__module__}.{type(layer).__name__}"
    if is_hooked(layer):
        return f"its {name} has a hook or a replaced forward"
    if not (has_plain_weights(layer) or (ahead and sharding.is_gathered_by_fsdp2(layer))):
        return f"its {name} has sharded or quantized weights"
    return None


def has_plain_weights(layer: nn.Linear) -> bool:
    weight, bias = parameter(layer, "weight"), parameter(layer, "bias")
    return type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN)


def parameter(module: nn.Module, name: str) -> Any:
    """As `getattr`, which looks among the parameters only after a slow failure elsewhere."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def device_type(x: Tensor) -> str:
    """For a tensor that has passed `why_no_kernels`. `x.device.type` is far slower."""
    return "cuda" if x.is_cuda else "cpu"


class Bypassed:
    """The children, such as an activation, that a fused method no longer calls."""

    def __init__(self, module: nn.Module, called: tuple[str | None, ...] = ()) -> None:
        self.children = [pair for pair in module.named_children() if pair[0] not in called]

    def why_changed(self, module: nn.Module) -> str | None:
        """If one did, the module's own method has to run."""
        for name, child in self.children:
            now = module._modules.get(name)
            if now is None or not (now is child or _is_replica_of(now, child)):
                return f"its {name} was exchanged"
            if is_hooked(now):
                return f"its {name} has a hook or a replaced forward"
            if isinstance(now, nn.Dropout) and now.p > 0:
                return f"its {name} now drops values"
        return None


def _is_replica_of(module: nn.Module, original: nn.Module) -> bool:
    """A replica of `nn.DataParallel` shares its original's tables of hooks."""
    return module._forward_hooks is original._forward_hooks
