"""What a norm gives FP8 layers in place of a tensor."""

from typing import Any, NamedTuple

import torch
from torch import nn

from cake_jit.nn import sharding
from cake_jit.nn.base import TensorPatch
from cake_jit.nn.install import is_replaced
from cake_jit.nn.plain import has_hooks
from cake_jit.quantized import Quantized


class QuantizedInput(NamedTuple):
    """Codes in `fp8_block`, and the dtype of the tensor that they stand for."""

    values: Quantized
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.values.row_output.shape

    @property
    def device(self) -> torch.device:
        return self.values.row_output.device

    def size(self, *args: Any, **kwargs: Any) -> Any:
        return self.values.row_output.size(*args, **kwargs)


class TakesCodes(TensorPatch):
    """Also takes a `QuantizedInput`, from a caller that has asked `why_needs_tensor`."""

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], QuantizedInput):
            return self.run_quantized(module, *args, **kwargs)
        return super().call(module, *args, **kwargs)

    def why_needs_tensor(self, module: nn.Module) -> str | None:
        raise NotImplementedError

    def run_quantized(self, module: nn.Module, x: QuantizedInput) -> Any:
        raise NotImplementedError


def is_unhooked(module: nn.Module) -> bool:
    """Whether `runs_only_our_forward` will hold once the module is patched."""
    is_wrapped = "_hf_hook" in vars(module) or is_replaced(module, "forward")
    return not (is_wrapped or has_hooks(module) or sharding.is_under_zero3(module))
