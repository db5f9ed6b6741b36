"""What `patch` needs to know of ZeRO-3, FSDP and tensor parallelism. It imports none of them."""

from collections import defaultdict
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.errors import Refusal

_LEAF = "_z3_leaf"  # as `deepspeed.utils.set_z3_leaf_modules` sets it
_FLAT = "_flat_param"
_TENSOR_PARALLEL = "TensorParallelLayer.install_forward.<locals>.tp_forward"  # of transformers


class Shapes:
    """The full shapes of a model's weights, of which each rank may hold a different part."""

    def __init__(self, model: nn.Module) -> None:
        self._flattened: dict[nn.Module, dict[str, torch.Size]] = defaultdict(dict)
        for wrapper in model.modules():  # of FSDP1, which makes one vector of many weights
            flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
            if flat is not None:
                self._note_flattened(flat)

    def _note_flattened(self, flat: Any) -> None:
        for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
            self._flattened[info.module][info.param_name] = shape
        for tied in flat._shared_param_infos:
            shape = self._flattened[tied.prim_module][tied.prim_param_name]
            self._flattened[tied.module][tied.param_name] = shape

    def of(self, module: nn.Module) -> dict[str, torch.Size]:
        """Of the module's own parameters, by name."""
        shapes = {
            name: getattr(each, "ds_shape", each.shape)
            for name, each in module._parameters.items()
            if each is not None and name != _FLAT
        }
        return shapes | self._flattened.get(module, {})

    def expect_known(self, module: nn.Module) -> None:
        own = (*module._parameters.values(), *vars(module).values())
        is_part = any(
            getattr(each, "_fsdp_flattened", False) for each in own if torch.is_tensor(each)
        )
        if is_part and module not in self._flattened:
            raise Refusal("FSDP has flattened its weights; patch the FSDP module that holds it")


def is_gathered_by_fsdp2(layer: nn.Module) -> bool:
    """Whether the layer's DTensors will be ordinary tensors while a module around it runs."""
    local = getattr(layer.weight, "_local_tensor", None)
    return "_is_fsdp_managed_module" in vars(layer) and type(local) in (Tensor, nn.Parameter)


def local_forward(module: nn.Module) -> CellType | None:
    """Where transformers' tensor parallelism keeps the `forward` that works on a rank's share."""
    wrapper: Any = vars(module).get("forward")
    if getattr(wrapper, "__qualname__", None) != _TENSOR_PARALLEL:
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))
    return cells.get("original_forward")


def is_under_zero3(module: nn.Module) -> bool:
    return "ds_id" in module.__dict__


def is_zero3_hook(hook: Callable[..., object]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")


def is_leaf(module: nn.Module) -> bool:
    return bool(getattr(module, _LEAF, False))


def mark_leaf(module: nn.Module) -> None:
    """ZeRO-3 then gathers all the module's weights around its call, forward and backward."""
    vars(module)[_LEAF] = True


def unmark_leaf(module: nn.Module) -> None:
    if not is_under_zero3(module):  # else it has set no hooks on the children, which need the mark
        vars(module).pop(_LEAF, None)


def call_gathered(layer: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`run(x)`, which reads the layer's weights, between the hooks in which ZeRO-3 gathers them."""
    if not is_under_zero3(layer):
        return run(x)
    vars(layer)["forward"] = run
    try:
        result: Tensor = layer(x)
    finally:
        del vars(layer)["forward"]
    return result
