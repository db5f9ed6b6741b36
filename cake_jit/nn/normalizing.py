"""What an RMSNorm computes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cake_jit.families.rms_norm.op import rms_norm
from cake_jit.nn.plain import why_not_plain


@dataclass(frozen=True)
class Normalizing:
    """The settings of `rms_norm`.

    `widens` makes the result FP32, as an FP32 weight or autocast does to a 16-bit input.
    """

    eps: float
    weight_offset: float = 0.0
    round_before_weight: bool = False
    widens: bool = False

    def __call__(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if self.widens and self.round_before_weight and weight is not None:
            factor = weight.float() + self.weight_offset if self.weight_offset else weight.float()
            return factor * rms_norm(x, None, self.eps)
        if self.widens:
            x = x.float()
        if weight is not None and weight.dtype != x.dtype:
            weight = weight.float()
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
        return y if self.widens else y.to(x.dtype)

    def __str__(self) -> str:
        words = [f"eps={self.eps:g}"]
        if self.weight_offset:
            words.append(f"weight_offset={self.weight_offset:g}")
        if self.round_before_weight:
            words.append("round_before_weight")
        return ", ".join(words)


def why_no_norm(x: Tensor, weight: Tensor | None) -> str | None:
    if x.dim() == 0:
        return "its input is a scalar"
    return why_not_plain(x) or (None if weight is None else why_not_plain(weight, "weight"))
