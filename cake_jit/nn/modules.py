"""Modules for new models."""

from functools import partial

import torch
from torch import Tensor, nn

from cake_jit.activation import Activation, as_activation
from cake_jit.families.rms_norm.call import dtype_of
from cake_jit.nn.base import Expected
from cake_jit.nn.fallbacks import Reporter
from cake_jit.nn.gating import Gating
from cake_jit.nn.layers import Anatomy, run_each, run_fused, unfused_without, uses_of, why_unfused
from cake_jit.nn.normalizing import Normalizing, why_no_norm
from cake_jit.nn.options import Options, expect_sizes
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.ops.arguments import expect_flags, expect_number, refuse_shape
from cake_jit.routing.usage import Use

# These modules have no report, so each cause of a fallback is logged once for the class.
_MLPS, _NORMS = Reporter("a cake_jit.nn.GatedMLP"), Reporter("a cake_jit.nn.RMSNorm")
_LAYER_NORMS = Reporter("a cake_jit.nn.LayerNorm")


class GatedMLP(nn.Module):
    """down_proj(f(gate_proj(x)) * up_proj(x)), with the parameter names of Llama or Phi-3.

    Args:
        hidden_size: The width of the input and of the result.
        intermediate_size: The width of the gate, and of up.
        activation: An `Activation`, or the name of its kind.
        bias: Whether the layers have biases.
        merged: Hold gate and up in one layer, `gate_up_proj`, as Phi-3 does.
        match_eager: As in `gated_mlp`.
        precision: Likewise. It holds while the layers are plain `nn.Linear` without hooks.
        recompute: Likewise.
    """

    _z3_leaf = True  # DeepSpeed's ZeRO-3 then gathers all the weights around the call

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation | str = "silu",
        bias: bool = False,
        merged: bool = False,
        match_eager: bool = False,
        precision: str = "native",
        recompute: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        expect_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        expect_flags(bias=bias, merged=merged)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.merged = merged
        self._options = Options(precision, recompute, match_eager)
        self._gating = Gating(as_activation(activation), match_eager=match_eager)

        linear = partial(nn.Linear, bias=bias, device=device, dtype=dtype)
        if merged:
            self.gate_up_proj = linear(hidden_size, 2 * intermediate_size)
        else:
            self.gate_proj = linear(hidden_size, intermediate_size)
            self.up_proj = linear(hidden_size, intermediate_size)
        self.down_proj = linear(intermediate_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        anatomy = self._anatomy()
        cause = as_in_forward(self, why_unfused(self, anatomy, x))
        if cause is None:
            return run_fused(self, anatomy, self._options, x)
        if not x.is_meta:
            _MLPS.fall_back(cause, unfused_without(self._options))
        return run_each(self, anatomy, x, _MLPS)

    def extra_repr(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self._options).items())
        return ", ".join([str(self._gating), *settings])

    def _anatomy(self) -> Anatomy:
        gate, up = ("gate_up_proj", None) if self.merged else ("gate_proj", "up_proj")
        return Anatomy(gate, up, "down_proj", self._gating)

    def _cake_jit_uses(self, plan: Expected) -> list[Use]:
        return uses_of(self, self._anatomy(), self._options, plan)


class _Norm(nn.Module):
    weight: nn.Parameter | None

    def __init__(
        self,
        width: int,
        eps: float,
        elementwise_affine: bool,
        weight_offset: float,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        expect_sizes(width=width)
        expect_flags(elementwise_affine=elementwise_affine)
        expect_number("eps", eps, 0, 1e30)
        expect_number("weight_offset", weight_offset, -1e30, 1e30)
        if weight_offset and not elementwise_affine:
            raise ValueError("weight_offset needs a weight, but elementwise_affine is False")
        self.width, self.eps, self.weight_offset = width, eps, weight_offset
        weight = torch.empty(width, device=device, dtype=dtype)
        self.register_parameter("weight", nn.Parameter(weight) if elementwise_affine else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - self.weight_offset)
        if (bias := self._bias()) is not None:
            nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(f"x must have a floating-point dtype, got {x.dtype}")
        if x.shape[-1:] != (self.width,):
            raise refuse_shape("x", x, f"shape [..., {self.width}]")
        normalizing, weight, bias = self._normalizing(), self.weight, self._bias()
        cause = why_no_norm(x, weight, bias)
        if cause is None:
            return normalizing(x, weight, bias)
        if not x.is_meta:
            (_LAYER_NORMS if normalizing.centers else _NORMS).fall_back(cause, "it runs in PyTorch")
        return normalizing.in_pytorch(x, weight, bias)

    def extra_repr(self) -> str:
        text = f"{self.width}, {self._normalizing()}"
        return f"{text}, no weight" if self.weight is None else text

    def _cake_jit_uses(self, plan: Expected) -> list[Use]:
        uses = partial(self._normalizing().uses, bias=self._bias() is not None)
        weight = dtype_of(self.weight)
        return [use for dtype in plan.dtypes for use in uses(dtype, weight, plan.backward)]

    def _normalizing(self) -> Normalizing:
        raise NotImplementedError

    def _bias(self) -> Tensor | None:
        return None


class RMSNorm(_Norm):
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), in the dtype of x.

    Args:
        width: The size of the last dimension.
        eps: Is added to the mean of the squares.
        elementwise_affine: Whether there is a `weight`. It starts at 1 - `weight_offset`.
        weight_offset: 1 in Gemma.
        round_before_weight: Also round to the dtype of x before the weight, as Llama does.
    """

    def __init__(
        self,
        width: int,
        eps: float = 1e-6,
        *,
        elementwise_affine: bool = True,
        weight_offset: float = 0.0,
        round_before_weight: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(width, eps, elementwise_affine, weight_offset, device, dtype)
        expect_flags(round_before_weight=round_before_weight)
        self.round_before_weight = round_before_weight
        self.reset_parameters()

    def _normalizing(self) -> Normalizing:
        return Normalizing(self.eps, self.weight_offset, self.round_before_weight)


class LayerNorm(_Norm):
    """`layer_norm` over the last dimension, in the dtype of x, with PyTorch's state dict.

    `bias` says whether a weight comes with one. The other arguments are those of `RMSNorm`.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        weight_offset: float = 0.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(width, eps, elementwise_affine, weight_offset, device, dtype)
        expect_flags(bias=bias)
        values = torch.empty(width, device=device, dtype=dtype)
        self.register_parameter(
            "bias", nn.Parameter(values) if bias and elementwise_affine else None
        )
        self.reset_parameters()

    def _normalizing(self) -> Normalizing:
        return Normalizing(self.eps, self.weight_offset, centers=True)

    def _bias(self) -> Tensor | None:
        return self.bias
