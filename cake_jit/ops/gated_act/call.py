"""What any call of the family is made of, and the checks that name a bad argument."""

from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit import formats
from cake_jit.activation import Activation, as_activation, is_adjusted
from cake_jit.formats import AMAX_FLOOR, FORMATS
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import (
    FLOATS,
    expect_device,
    expect_flags,
    expect_like,
    expect_supported_device,
    expect_tensor,
    refuse_shape,
)
from cake_jit.ops.outputs import Outputs
from cake_jit.ops.scaling import check_given_scale, check_rule, not_offered, rule_arguments
from cake_jit.scalars import as_builtin

INPUT_NAMES = ("x", "up", "grad_output", "row_weights", "counts", "expert_ends", "scale")
# In that order, which is the binding's. A named tuple would show in a call's host time.
Optional = Tensor | None
Inputs = tuple[Tensor, Optional, Optional, Optional, Optional, Optional, Optional]

_FLAGS = ("interleaved", "match_eager", "rowwise", "colwise", "pow2_scales")
_STAGES = {
    "gated_act": "fwd",
    "gated_act_backward": "bwd",
    "gated_act_recompute": "bwd",
    "gated_act_quantize": "fwd",
    "gated_act_quantize_backward": "bwd",
    "quantize": "quantize",
    "silu_and_mul_mxfp8_quantize": "fwd",
    "silu_and_mul_mxfp8_quantize_backward": "bwd",
}


class Settings(NamedTuple):
    """A call's arguments but for its tensors, as they were given."""

    function: str
    activation: Activation | str = "silu"
    interleaved: bool = False
    match_eager: bool = False
    expert_alignment: int = 1
    format: str = "mxfp8"
    scale_layout: str | None = None
    rowwise: bool = True
    colwise: bool = False
    amax_floor: float = AMAX_FLOOR
    pow2_scales: bool = False


def plain_inputs(x: Tensor, grad: Tensor | None) -> Inputs:
    return x, None, grad, None, None, None, None


def checked_alignment(alignment: int) -> int:
    """Also before it goes into a plan's key, in which 2.0 and 2 are the same."""
    alignment = as_builtin(alignment)
    if not (isinstance(alignment, int) and 1 <= alignment <= 2**30):
        raise ValueError(f"expert_alignment must be an integer from 1 to 2^30, got {alignment!r}")
    return alignment


def input_name(settings: Settings) -> str:
    return "gated_input" if settings.function.startswith("silu_and_mul") else "x"


def activation_options(by: Activation, match_eager: bool, dtype: torch.dtype) -> dict[str, Value]:
    rounds = bool(match_eager) and dtype != torch.float32
    return {"activation": by.kind, "adjusted": is_adjusted(by), "match_eager": rounds}


def adjustments(by: Activation) -> tuple[float | None, ...]:
    """As a binding takes them."""
    return (by.gate_scale, by.alpha, by.limit, by.up_offset) if is_adjusted(by) else (None,) * 4


class Call:
    """A call that has passed the checks that allocation needs. The binding makes the rest."""

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self.settings, self.inputs = settings, inputs
        self.stage = _STAGES[settings.function]
        self.recomputes = settings.function == "gated_act_recompute"
        self.quantizes = "quantize" in settings.function
        self.activation = as_activation(settings.activation)
        self.layout = formats.layout_of(settings.format, settings.scale_layout)
        expect_flags(**{name: getattr(settings, name) for name in _FLAGS})
        self.gates = self._check_values()
        self._check_experts()
        if self.quantizes:
            self._check_format()

    def result_shape(self) -> tuple[int, ...]:
        """Of the values before they are quantized, with both gradients side by side."""
        return (*self.inputs[0].shape[:-1], self.gates * (2 if self.stage == "bwd" else 1))

    def outputs(self) -> Outputs:
        settings, stacked = self.settings, self.inputs[4] is not None
        sides = bool(settings.rowwise), bool(settings.colwise)
        return Outputs(self.result_shape(), settings.format, self.layout, *sides, stacked)

    def form(self) -> str:
        settings = self.settings
        if not self.quantizes:
            return "gated_act.recompute" if self.recomputes else f"gated_act.{self.stage}"
        sides = "row" if not settings.colwise else "both" if settings.rowwise else "col"
        return f"gated_act.{settings.format}_{self.stage}_{sides}"

    def size(self) -> int:
        return self.inputs[0].shape[:-1].numel() * self.gates

    def options(self) -> dict[str, Value]:
        x, _, _, row_weights, counts, expert_ends, _ = self.inputs
        options: dict[str, Value] = {"dtype": FLOATS[x.dtype]}
        if self.stage != "quantize":
            options |= activation_options(self.activation, self.settings.match_eager, x.dtype)
        if not self.recomputes:
            options["skip_padding"] = counts is not None or expert_ends is not None
        if self.stage != "quantize" and not self.recomputes:
            options["interleaved"] = bool(self.settings.interleaved)
            options["weighted"] = row_weights is not None
        return options

    def scalars(self) -> tuple[object, ...]:
        """The binding's arguments after the inputs. None, its default, is the quickest to pass."""
        settings = self.settings
        return (
            None if self.inputs[5] is None else settings.expert_alignment,
            *adjustments(self.activation),
            *rule_arguments(settings.scale_layout, settings.amax_floor, settings.pow2_scales),
        )

    def check_out(self, out: object) -> None:
        x = self.inputs[0]
        if out is not None and self.quantizes:
            self.outputs().check(out, x.device)
        elif out is not None:
            expect_like("out", out, x, self.result_shape())

    def check_row_weights_grad(self, buffer: Tensor | None) -> None:
        if buffer is not None:
            if self.inputs[3] is None:
                raise ValueError("row_weights_grad needs row_weights, got None")
            self._expect_per_row("row_weights_grad", buffer)

    def _check_values(self) -> int:
        """Returns K."""
        x, up, grad_output, row_weights = self.inputs[:4]
        name = input_name(self.settings)
        expect_tensor(name, x, *(FLOATS if name == "x" else [torch.bfloat16]))
        expect_supported_device(name, x)
        if x.dim() < 1 + self.quantizes:
            raise refuse_shape(
                name, x, "at least " + ("2 dimensions" if self.quantizes else "1 dimension")
            )
        if up is not None:
            if self.settings.interleaved:
                raise ValueError("up must be None when interleaved=True, since x then holds both")
            expect_like("up", up, x, x.shape)
        merged = up is None and self.stage != "quantize"
        gates = x.shape[-1] // 2 if merged else x.shape[-1]
        multiple = self._multiple_of_k()
        if x.shape[-1] % (2 * multiple if merged else multiple):
            columns = "2K columns" if merged else "K columns"
            with_k = f"with K a multiple of {multiple}" if multiple > 1 else "of gate and up"
            raise refuse_shape(name, x, f"{columns} {with_k}")
        if self.stage == "bwd":
            expect_like("grad_output", grad_output, x, (*x.shape[:-1], gates))
        if row_weights is not None:
            self._expect_per_row("row_weights", row_weights)
        return gates

    def _multiple_of_k(self) -> int:
        """No block may span the gradients of gate and of up."""
        settings = self.settings
        two_parts = self.quantizes and self.stage == "bwd" and not settings.interleaved
        fixed = two_parts or input_name(settings) == "gated_input"
        return (FORMATS[settings.format].block or 1) if fixed else 1

    def _check_experts(self) -> None:
        x, counts, ends = self.inputs[0], self.inputs[4], self.inputs[5]
        if counts is not None and ends is not None:
            raise ValueError("give counts for 3-D input or expert_ends for 2-D input, not both")
        for name, bounds, rank in (("counts", counts, 3), ("expert_ends", ends, 2)):
            if bounds is not None:
                expect_tensor(name, bounds, torch.int32)
                expect_device(name, bounds, x.device)
                if x.dim() != rank:
                    raise refuse_shape("x", x, f"{rank} dimensions with {name}")
                if bounds.dim() != 1 or (rank == 3 and bounds.shape[0] != x.shape[0]):
                    count = x.shape[0] if rank == 3 else "experts"
                    raise refuse_shape(name, bounds, f"shape [{count}]")
        if ends is not None:
            checked_alignment(self.settings.expert_alignment)

    def _check_format(self) -> None:
        settings, format = self.settings, self.settings.format
        if not (settings.rowwise or settings.colwise):
            raise ValueError("at least one of rowwise and colwise must be true, got neither")
        if settings.colwise and FORMATS[format].block is None:
            raise not_offered("colwise=True", format, "mxfp8, fp8_block and fp8_block_2d")
        x, counts, scale = self.inputs[0], self.inputs[4], self.inputs[6]
        check_rule(format, self.layout, settings.amax_floor, settings.pow2_scales)
        check_given_scale(format, scale, x.device, None if counts is None else x.shape[0])

    def _expect_per_row(self, name: str, tensor: Tensor) -> None:
        x = self.inputs[0]
        expect_tensor(name, tensor, torch.float32)
        expect_device(name, tensor, x.device)
        leading = tuple(x.shape[:-1])
        if tensor.shape != ((*leading, 1) if tensor.dim() == x.dim() else leading):
            raise refuse_shape(name, tensor, f"shape {list(leading)} or {[*leading, 1]}")
