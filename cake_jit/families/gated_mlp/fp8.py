"""The MLP with FP8 GEMMs, on a matrix of tokens.

Gate's and up's weights are multiplied as one. Widths are padded with zeros to whole blocks.
Tokens are never copied for that: the quantizers pad the side that a weight's gradient sums over.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.families.gated_act import op as gated_act
from cake_jit.families.gated_act import plan
from cake_jit.families.gated_mlp import recipes
from cake_jit.families.gated_mlp.call import Needs, Settings, Weights
from cake_jit.families.gated_mlp.recipes import Factor
from cake_jit.formats import E4M3, ceil_div
from cake_jit.ops.op import Op
from cake_jit.quantized import Quantized

_BLOCK = 128


def new_projected(x: Tensor, weights: Weights, tokens: int) -> Tensor:
    return x.new_empty(torch.sym_max(tokens, 1), 2 * _whole(weights.down_weight.shape[1]))


class Fp8Mlp:
    def __init__(self, x: Tensor, weights: Weights, settings: Settings) -> None:
        self._x, self._weights, self._settings = x, weights, settings
        self._tokens = max(len(x), 1)  # the scaled GEMM takes no empty matrix
        self._recipe, self._width = recipes.recipe_for(x.device), weights.down_weight.shape[1]

    def project(self) -> Tensor:
        weights = self._weights
        x = Factor.rows_of(self._quantize(self._x, True, False), self._recipe.format)
        projected = self._gemm(x, self._weight(self._merged(), False))[: self._tokens]
        if weights.gate_bias is not None or weights.up_bias is not None:
            projected += self._stack(weights.gate_bias, weights.up_bias)
        return projected

    def finish(self, projected: Tensor) -> Tensor:
        weights = self._weights
        q = self._gated(gated_act.ACTIVATE_QUANTIZE, projected, None, True, False)
        hidden = Factor.rows_of(q, self._recipe.format)
        result = self._gemm(hidden, self._weight(_padded(weights.down_weight), False))
        result = result[: len(self._x), : len(weights.down_weight)]
        return result if weights.down_bias is None else result.add_(weights.down_bias)

    def backward(self, projected: Tensor, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        weights, format = self._weights, self._recipe.format
        found = {"down_bias": grad.sum(0)} if needs.down_bias else {}
        if not (needs.projections or needs.down_weight):
            return found
        q = self._quantize(grad, needs.projections, needs.down_weight)
        if needs.down_weight:
            hidden = self._gated(gated_act.ACTIVATE_QUANTIZE, projected, None, False, True)
            result = self._gemm(Factor.columns_of(q, format), Factor.columns_of(hidden, format))
            found["down_weight"] = result[: grad.shape[1], : self._width]
            del hidden
        if needs.projections:
            down = self._weight(_padded(weights.down_weight), True)
            hidden_grad = self._gemm(Factor.rows_of(q, format), down)[: self._tokens]
            found |= self._through_gates(projected, hidden_grad, needs)
        return found

    def _through_gates(self, projected: Tensor, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        found, format, (tokens, hidden) = {}, self._recipe.format, self._x.shape
        for_weights = needs.gate_weight or needs.up_weight
        if needs.x or for_weights:
            q = self._gated(gated_act.BACKWARD_QUANTIZE, projected, grad, needs.x, for_weights)
        if needs.x:
            result = self._gemm(Factor.rows_of(q, format), self._weight(self._merged(), True))
            found["x"] = result[:tokens, :hidden]
        if for_weights:
            x = Factor.columns_of(self._quantize(self._x, False, True), format)
            found |= self._unstack(
                self._gemm(Factor.columns_of(q, format), x)[:, :hidden], "weight"
            )
        if needs.gate_bias or needs.up_bias:
            values = gated_act.BACKWARD.run(_args(projected, grad, self._settings.gating()))[0]
            found |= self._unstack(values.sum(0), "bias")
        return found

    def _merged(self) -> Tensor:
        return _padded(self._stack(self._weights.gate_weight, self._weights.up_weight))

    def _stack(self, gate: Any, up: Any) -> Tensor:
        """Weights or biases: the gate's above up's, each padded."""
        padding = _whole(self._width) - self._width
        if self._weights.up_weight is None:
            if not padding:
                merged: Tensor = gate
                return merged
            gate, up = gate.tensor_split(2)
        gate = torch.zeros_like(up) if gate is None else gate
        up = torch.zeros_like(gate) if up is None else up
        zeros = [gate.new_zeros(padding, *gate.shape[1:])] if padding else []
        return torch.cat([gate, *zeros, up, *zeros])

    def _unstack(self, gradient: Tensor, kind: str) -> dict[str, Tensor]:
        gate, up = (half[: self._width] for half in gradient.tensor_split(2))
        if self._weights.up_weight is not None:
            return {f"gate_{kind}": gate, f"up_{kind}": up}
        return {
            f"gate_{kind}": gradient if len(gradient) == 2 * self._width else torch.cat([gate, up])
        }

    def _gemm(self, a: Factor, b: Factor) -> Tensor:
        return self._recipe.gemm(a, b, self._x.dtype)

    def _weight(self, weight: Tensor, transposed: bool) -> Factor:
        format = self._recipe.weight_format
        settings = plan.Settings(format=format, rowwise=not transposed, colwise=transposed)
        q = Quantized(*gated_act.QUANTIZE.run(_args(weight, None, settings))[:4])
        return Factor.columns_of(q, format) if transposed else Factor.rows_of(q, format)

    def _quantize(self, tokens: Tensor, rowwise: bool, colwise: bool) -> Quantized:
        tokens = _padded(tokens, self._tokens)
        settings = plan.Settings(rowwise=rowwise, colwise=colwise)
        return self._run(gated_act.QUANTIZE, tokens, None, settings, tokens.shape[1])

    def _gated(
        self, op: Op, projected: Tensor, grad: Tensor | None, rowwise: bool, colwise: bool
    ) -> Quantized:
        settings = self._settings.gating(rowwise=rowwise, colwise=colwise)
        width = projected.shape[1] // (2 if grad is None else 1)
        return self._run(op, projected, grad, settings, width)

    def _run(
        self, op: Op, x: Tensor, grad: Tensor | None, settings: plan.Settings, width: int
    ) -> Quantized:
        """The rowwise side may get a few more rows. Nothing writes them or reads their results."""
        settings = settings._replace(format=self._recipe.format, pad_to=_BLOCK)
        rows = ceil_div(len(x), self._recipe.row_multiple) * self._recipe.row_multiple
        if rows == len(x) or not settings.rowwise:
            return Quantized(*op.run(_args(x, grad, settings))[:4])
        codes = x.new_empty(rows, width, dtype=E4M3)
        scales = x.new_empty(width // _BLOCK, rows, dtype=torch.float32).t()
        args = _args(x, grad, settings._replace(scale_layout="column_major_aligned"))
        _, col_output, _, col_scales, _ = op.run(args, (codes[: len(x)], None, scales[: len(x)]))
        return Quantized(codes, col_output, scales, col_scales)


def _args(x: Tensor, grad: Tensor | None, settings: plan.Settings) -> tuple[object, ...]:
    """For the ops of `gated_act`."""
    return x, None, grad, None, None, None, None, settings


def _whole(size: int) -> int:
    """Never zero, which the scaled GEMM does not take."""
    blocks: int = torch.sym_max(ceil_div(size, _BLOCK), 1)
    return blocks * _BLOCK


def _padded(matrix: Tensor, rows: int | None = None) -> Tensor:
    """To whole blocks, or to `rows` of whole blocks."""
    height, width = matrix.shape
    below, beside = (rows or _whole(height)) - height, _whole(width) - width
    return pad(matrix, (0, beside, 0, below)) if below or beside else matrix
