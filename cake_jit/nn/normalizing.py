"""What an RMSNorm computes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cake_jit.nn.plain import is_plain_tensor
from cake_jit.ops.rms_norm import rms_norm


@dataclass(frozen=True)
class Normalizing:
    """The settings of `rms_norm`."""

    eps: float
    weight_offset: float = 0.0
    round_before_weight: bool = False

    def __call__(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return rms_norm(
            x,
            weight,
            self.eps,
            weight_offset=self.weight_offset,
            round_before_weight=self.round_before_weight,
        )

    def in_pytorch(self, x: Tensor, weight: Tensor | None) -> Tensor:
        """For what the kernels do not take, such as float64 and DTensors."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.round_before_weight:
            y = y.to(x.dtype).to(wide.dtype)
        if weight is not None:
            y = y * (weight.to(wide.dtype) + self.weight_offset)
        return y.to(x.dtype)

    def __str__(self) -> str:
        offset = [f"weight_offset={self.weight_offset:g}"] * (self.weight_offset != 0)
        rounding = ["round_before_weight"] * self.round_before_weight
        return ", ".join([f"eps={self.eps:g}", *offset, *rounding])


def suits_norm(x: Tensor, weight: Tensor | None) -> bool:
    if not is_plain_tensor(x) or x.dim() == 0:
        return False
    return weight is None or (is_plain_tensor(weight) and weight.dtype in (x.dtype, torch.float32))
