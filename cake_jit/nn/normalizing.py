"""What a norm computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.families.rms_norm import layer_norm as layer_norms
from cake_jit.families.rms_norm import op as rms_norms
from cake_jit.families.rms_norm.call import layer_options, options_of
from cake_jit.families.rms_norm.fork import fork
from cake_jit.families.rms_norm.layer_norm import add_layer_norm, layer_norm
from cake_jit.families.rms_norm.op import add_rms_norm, rms_norm
from cake_jit.nn.plain import why_not_beside, why_not_plain
from cake_jit.routing.usage import Use


@dataclass(frozen=True)
class Normalizing:
    """The settings of `rms_norm` or, if it `centers`, of `layer_norm`.

    `widens` makes the result FP32, as an FP32 weight or autocast does to a 16-bit input.
    """

    eps: float
    weight_offset: float = 0.0
    round_before_weight: bool = False
    widens: bool = False
    centers: bool = False
    gate_first: bool = False
    group_size: int | None = None

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        if self._rounds_then_widens(weight is not None):
            assert weight is not None
            factor = weight.float() + self.weight_offset if self.weight_offset else weight.float()
            return factor * self._rms_norm(x, None, gate)
        if self.widens:
            x, gate = x.float(), None if gate is None else gate.float()
        weight, bias = beside(x, weight), beside(x, bias)
        if self.centers:
            return layer_norm(x, weight, bias, self.eps, weight_offset=self.weight_offset)
        return self._rms_norm(x, weight, gate)

    @property
    def can_join(self) -> bool:
        """Whether it can share a launch with an addition or a rotation."""
        return not self.widens and self.group_size is None

    def added(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        weight, offset = beside(x, weight), self.weight_offset
        if self.centers:
            bias = beside(x, bias)
            return add_layer_norm(x, residual, weight, bias, self.eps, weight_offset=offset)
        rounds = self.round_before_weight
        return add_rms_norm(
            x, residual, weight, self.eps, weight_offset=offset, round_before_weight=rounds
        )

    def prepare_added(self, *tensors: Tensor | None) -> Callable[..., Sequence[Tensor]]:
        """`added`, as `Op.prepare` gives it, for vectors that need no cast."""
        run = (layer_norms if self.centers else rms_norms).NORM.prepare(*tensors, self._settings())

        def added(*tensors: Tensor | None) -> tuple[Tensor, Tensor]:
            results = run(*tensors)
            return results[0], results[-1]

        return added

    def forked(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x`, and `x` for a residual, whose gradient joins the norm's backward."""
        return fork(x, beside(x, weight), beside(x, bias), self._settings())

    def uses(
        self,
        dtype: torch.dtype,
        weight: torch.dtype | None,
        backward: bool,
        *,
        bias: bool = False,
        gate: bool = False,
        adds: bool = False,
    ) -> list[Use]:
        """The forms that a call on these dtypes runs."""
        if self._rounds_then_widens(weight is not None):
            weight, rounds = None, False
        else:
            dtype, rounds = torch.float32 if self.widens else dtype, self.round_before_weight
            weight = weight if weight in (None, dtype) else torch.float32  # as `beside` leaves it
        kind, options = "grouped_" if self.group_size else "", options_of(dtype, weight, rounds)
        if self.centers:
            kind, options = "layer_", layer_options(dtype, weight, bias)
        elif gate:
            kind, options["gate_first"] = "gated_", self.gate_first
        prefix = "rms_norm.add_" if adds else "rms_norm."
        passes = ("fwd", "bwd") if backward else ("fwd",)
        return [Use(f"{prefix}{kind}{each}", options) for each in passes]

    def in_pytorch(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """For what the kernels do not take, such as float64 and DTensors."""
        wide = torch.promote_types(x.dtype, torch.float32)
        y = x.to(wide)
        if gate is not None and self.gate_first:
            y = y * F.silu(gate.to(wide))
        if self.group_size:
            y = y.unflatten(-1, (-1, self.group_size))
        if self.centers:
            y = y - y.mean(-1, keepdim=True)
        y = y * (y.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.group_size:
            y = y.flatten(-2)
        if self.round_before_weight:
            y = y.to(x.dtype).to(wide)
        if weight is not None:
            y = y * (weight.to(wide) + self.weight_offset)
        if bias is not None:
            y = y + bias.to(wide)
        if gate is not None and not self.gate_first:
            y = y * F.silu(gate.to(wide))
        return y if self.widens else y.to(x.dtype)

    def _settings(self) -> layer_norms.Settings | rms_norms.Settings:
        if self.centers:
            return layer_norms.Settings(self.eps, self.weight_offset)
        return rms_norms.Settings(self.eps, self.weight_offset, self.round_before_weight)

    def _rounds_then_widens(self, has_weight: bool) -> bool:
        return self.widens and self.round_before_weight and has_weight

    def _rms_norm(self, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
        return rms_norm(
            x,
            weight,
            self.eps,
            weight_offset=0.0 if weight is None else self.weight_offset,
            round_before_weight=self.round_before_weight and not self.widens,
            gate=gate,
            gate_first=self.gate_first and gate is not None,
            group_size=self.group_size,
        )

    def __str__(self) -> str:
        words = [f"eps={self.eps:g}"]
        if self.weight_offset:
            words.append(f"weight_offset={self.weight_offset:g}")
        if self.round_before_weight:
            words.append("round_before_weight")
        if self.gate_first:
            words.append("gate_first")
        if self.group_size:
            words.append(f"group_size={self.group_size}")
        return ", ".join(words)


def beside(x: Tensor, vector: Tensor | None) -> Tensor | None:
    """A weight, or another companion of `x`, in a dtype that the kernels take."""
    return vector if vector is None or vector.dtype == x.dtype else vector.float()


def why_no_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> str | None:
    if x.dim() == 0:
        return "its input is a scalar"
    cause = why_not_plain(x) or (None if weight is None else why_not_beside(weight, "weight"))
    return cause or (None if bias is None else why_not_beside(bias, "bias"))
