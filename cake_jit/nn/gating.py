"""The step between a gated MLP's projections."""

from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from cake_jit.activation import Activation, activation_options, is_adjusted
from cake_jit.families.gated_act.op import gated_act
from cake_jit.jit.family import Value
from cake_jit.nn.plain import why_not_plain
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use


@dataclass(frozen=True)
class Gating:
    """f(gate) * up, of two tensors or of one that holds both."""

    activation: Activation
    interleaved: bool = False
    match_eager: bool = False

    def __call__(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        return gated_act(
            x,
            up,
            activation=self.activation,
            interleaved=self.interleaved,
            match_eager=self.match_eager,
        )

    def uses(self, dtype: torch.dtype, backward: bool, gated: bool = True) -> list[Use]:
        options = self.options(dtype) | {"interleaved": self.interleaved, "gated": gated}
        passes = ("fwd", "bwd") if backward else ("fwd",)
        return [Use(f"gated_act.{each}", options) for each in passes]

    def options(self, dtype: torch.dtype) -> dict[str, Value]:
        activation = activation_options(self.activation, self.match_eager, dtype.itemsize)
        return {"dtype": FLOATS[dtype], **activation}

    def why_not_prebuilt(self, x: Tensor) -> str | None:
        """The first release had no ReLU, so an older cache lacks only that."""
        if not (self.activation.kind in ("relu", "relu2") and forbids_compiling()):
            return None
        return why_not_prebuilt(x.device, self.uses(x.dtype, torch.is_grad_enabled()))

    def in_pytorch(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        """For what the kernels do not take, such as float64 and DTensors."""
        by, gate = self.activation, x
        if up is None:
            gate, up = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        if by.gate_scale != 1:
            gate = gate * by.gate_scale
        if by.limit is not None:
            gate, up = gate.clamp(max=by.limit), up.clamp(-by.limit, by.limit)
        if by.up_offset:
            up = up + by.up_offset
        if by.kind in ("relu", "relu2"):
            return (gate.relu() if by.kind == "relu" else gate.relu().square()) * up
        if by.kind != "silu":
            return F.gelu(gate, approximate="tanh" if by.kind == "gelu_tanh" else "none") * up
        return (F.silu(gate) if by.alpha == 1 else gate * (gate * by.alpha).sigmoid()) * up

    def __str__(self) -> str:
        by = self.activation
        changed = [f.name for f in fields(by)[1:] if getattr(by, f.name) != f.default]
        settings = ", ".join(f"{name}={getattr(by, name):g}" for name in changed)
        text = f"{by.kind}({settings})" if is_adjusted(by) else by.kind
        return f"{text}, interleaved" if self.interleaved else text


def why_no_gated_act(gate: Tensor, up: Tensor | None) -> str | None:
    cause = why_not_plain(gate, "gate")
    if cause is not None or up is None:
        return cause
    if gate.dtype != up.dtype or gate.shape != up.shape:
        return "its gate and up differ in dtype or shape"
    return why_not_plain(up, "up")
