"""The tensors of one launch and what it must write, for `fp8_gemm` and `fp8_decode`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cake_jit.activation import adjustments
from cake_jit.families.fp8_gemm import blocks, general, steps
from cake_jit.families.fp8_gemm.call import BLOCK, Tokens, Weight
from cake_jit.families.gated_act import plan, reference
from cake_jit.families.gated_mlp.workloads import gating
from cake_jit.families.moe_experts.call import Settings
from cake_jit.families.moe_experts.general import through_gates
from cake_jit.families.moe_experts.steps import WEIGHT_GRAD_COLS
from cake_jit.families.moe_rows.workloads import order_of
from cake_jit.formats import E4M3, ceil_div
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.workload import Function, Workload, normals

# Hopper's tensor cores keep about 14 bits of a block's sum. That is far less than a 16-bit result
# resolves, but it makes a few of them round the other way.
LINEAR_TOLERANCE = 2**-8
GATED_TOLERANCE = 2**-7  # gate, up and the activation may each do so
# An error of 2^-8 moves one code in 24 to its neighbour, which is 9% away. That is 2% by norm.
CODES_TOLERANCE = 2**-5


class _NoScales(Workload):
    """A decode kernel does not quantize the activation, so its last output is None."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (*super().arguments, None)


class Problem:
    """`width` features from `depth`. With `ids`, each of `experts` has a weight.

    If `exact`, codes are small integers and scales are powers of two. No sum is then rounded, so
    a kernel must give the reference's bits. Times need normal values, which draw more power.
    """

    def __init__(
        self,
        form: str,
        tokens: int,
        depth: int,
        width: int,
        device: torch.device,
        options: Mapping[str, Value],
        *,
        ids: Tensor | None = None,
        experts: int = 0,
        exact: bool = False,
        has_bias: bool = False,
    ) -> None:
        family, _, self.name = form.partition(".")
        self.is_decode, self.exact, self.has_bias = family == "fp8_decode", exact, has_bias
        self.dtype = dtype_named(options.get("dtype", "bf16"))
        self.normal, (self.by, self.match_eager) = normals(device, self.dtype), gating(options)
        self.order = None if ids is None else order_of(ids, experts)
        self.stack = () if ids is None else (experts,)
        self.rows, self.depth, self.width = tokens if ids is None else ids.numel(), depth, width
        self.gathers = self.name.startswith("experts_gate")
        # The exact ones try both kernels of a decode program.
        self.takes_values = (
            self.is_decode and has_bias if exact else steps.takes_values(form, self.rows)
        )
        self.x = self._tokens(tokens if self.gathers else self.rows)

    def workload(self) -> Workload:
        make = getattr(self, "_" + self.name.removeprefix("experts_"))
        inputs, outputs, expected, tolerance, fallback = make()
        flops = 2 * self.rows * self.depth * self.width * (2 if "gate_up" in self.name else 1)
        size = ceil_div(self.rows, self.stack[0]) if self.stack else self.rows
        rows = self.rows if self.stack else self.width
        kind = _NoScales if self.is_decode and "gate_up" in self.name else Workload
        inputs = [*self.x, *inputs]
        return kind(size, inputs, outputs, expected, tolerance, fallback, flops=flops, rows=rows)

    def _linear(self) -> tuple[Any, ...]:
        weight, bias = self._weight(), self._bias()
        return (
            [*weight, bias, *(self.order or ())[:1]],
            [self._rows()],
            lambda: [self._product(weight, bias)],
            0 if self.exact else LINEAR_TOLERANCE,
            lambda: self._general(weight, bias),
        )

    def _gate_up(self) -> tuple[Any, ...]:
        """Only the exact ones keep gate and up, so that the times are those of inference."""
        weights, biases = (self._weight(), self._weight()), (self._bias(), self._bias())
        inputs = [*weights[0], *weights[1], *biases, *(self.order or ())[:2], *adjustments(self.by)]
        outputs = [self._rows(), self._rows()] if self.exact else []
        inputs += [] if self.exact else [None, None]
        if self.is_decode:
            outputs.append(self._rows())
        else:
            scales = self.normal(ceil_div(self.width, BLOCK), self.rows, dtype=torch.float32)
            outputs += [self._rows().to(E4M3), scales.T]

        def expected() -> list[Tensor]:
            kept = list(map(self._product, weights, biases))
            by: dict[str, Any] = {"activation": self.by, "match_eager": self.match_eager}
            if self.is_decode:
                hidden = [reference.gated_act(*kept, **by)]
            else:
                hidden = list(reference.gated_act_quantize(*kept, format="fp8_block", **by)[::2])
            return kept + hidden if self.exact else hidden

        def fallback() -> object:
            gate, up = map(self._general, weights, biases)
            return blocks.activated(gate, up, plan.Settings(self.by, match_eager=self.match_eager))

        tolerance = GATED_TOLERANCE if self.is_decode else CODES_TOLERANCE
        return inputs, outputs, expected, 0 if self.exact else tolerance, fallback

    def _gates_grad(self) -> tuple[Any, ...]:
        assert self.order is not None
        order, weight, projected = (
            self.order,
            self._weight(),
            self.normal(self.rows, 2 * self.width),
        )
        weights = self.normal(*order.rows.shape, dtype=torch.float32)
        by: dict[str, Any] = {"activation": self.by, "match_eager": self.match_eager}

        def expected() -> list[Tensor]:
            grad, wide = self._product(weight, None).float(), projected.float()
            hidden, row_weights = reference.gated_act(wide, **by), weights.view(-1, 1)[order.slots]
            parts = torch.stack([t.sum(1) for t in (hidden * grad).split(WEIGHT_GRAD_COLS, 1)], 1)
            both = reference.gated_act_backward(wide, grad_output=grad * row_weights, **by)
            return [parts[order.rows.flatten()], *both.chunk(2, 1), hidden * row_weights]

        def fallback() -> object:
            grad = self._general(weight, None)
            return through_gates(grad, projected, weights, order, Settings(**by), True)

        inputs = [*weight, *projected.chunk(2, 1), weights.flatten(), *order[:2]]
        parts = weights.new_empty(self.rows, ceil_div(self.width, WEIGHT_GRAD_COLS))
        outputs = [parts, self._rows(), self._rows(), self._rows()]
        return [*inputs, *adjustments(self.by)], outputs, expected, GATED_TOLERANCE, fallback

    def _tokens(self, count: int) -> Tokens:
        if self.exact:
            codes = self._integers(count, self.depth)
            if self.is_decode:  # so that quantizing them finds these scales again
                codes[:, 5::BLOCK] = 448
            scales = self._powers(count, ceil_div(self.depth, BLOCK))
            x = Tokens(codes.to(E4M3), scales)
            return Tokens(blocks.dequantized_tokens(x, self.dtype)) if self.takes_values else x
        values = self.normal(count, self.depth)
        if self.takes_values:
            return Tokens(values)
        layout = "linear" if self.gathers else "column_major"
        return Tokens(*reference.quantize(values, format="fp8_block", scale_layout=layout)[::2])

    def _weight(self) -> Weight:
        shape = (*self.stack, self.width, self.depth)
        if not self.exact:
            return normal_weight(self.normal, *shape)
        scales = self._powers(*self.stack, *(ceil_div(each, BLOCK) for each in shape[-2:]))
        return Weight(self._integers(*shape).to(E4M3), scales)

    def _bias(self) -> Tensor | None:
        return self._integers(*self.stack, self.width) if self.has_bias else None

    def _integers(self, *shape: int) -> Tensor:
        return self.normal(*shape).mul(2).round().clamp(-3, 3) + 0  # never -0

    def _powers(self, *shape: int) -> Tensor:
        """From 2^-5 to 2^-3, which keeps the activations within FP16."""
        exponents = self.normal(*shape, dtype=torch.float32).round().clamp(-1, 1).int()
        return ((exponents + 123) << 23).view(torch.float32)

    def _rows(self) -> Tensor:
        return self.normal(self.rows, self.width)

    def _by_row(self, x: Tokens) -> Tokens:
        if self.order is None or not self.gathers:
            return x
        tokens = self.order.slots // self.order.rows.shape[1]
        if x.scales is None:
            return Tokens(x.values[tokens])
        return Tokens(x.values.view(torch.uint8)[tokens].view(E4M3), x.scales[tokens])

    def _product(self, weight: Weight, bias: Tensor | None) -> Tensor:
        x = self._by_row(self.x)
        if x.scales is None:
            x = Tokens(*reference.quantize(x.values, format="fp8_block")[::2])
        values = blocks.dequantized_tokens(x, torch.float64)
        if self.order is None:
            return _exact(values, weight, bias).to(self.dtype)
        products = [
            _exact(rows, Weight(*(t[e] for t in weight)), None if bias is None else bias[e])
            for e, rows in enumerate(values.tensor_split(self.order.ends[:-1].tolist()))
        ]
        return torch.cat(products).to(self.dtype)

    def _general(self, weight: Weight, bias: Tensor | None) -> Tensor:
        out = self.x.values.new_empty(self.rows, self.width, dtype=self.dtype)
        if self.order is None:
            general.linear(self.x, weight, bias, out)
        else:
            general.experts_linear(self._by_row(self.x), weight, bias, self.order, out)
        return out


def normal_weight(normal: Function, *shape: int) -> Weight:
    """Codes that fill their range as a quantizer's do, for results near 1."""
    *stack, rows, depth = shape
    codes = normal(*shape).mul_(112).clamp_(-448, 448).to(E4M3)
    spread = normal(*stack, ceil_div(rows, BLOCK), ceil_div(depth, BLOCK), dtype=torch.float32)
    return Weight(codes, spread.mul_(0.25).exp_() * depth**-0.5 / 112)


def _exact(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return x @ blocks.dequantized(weight, torch.float64).T + (0 if bias is None else bias)
