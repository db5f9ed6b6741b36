"""The MLP with FP8 GEMMs, on a matrix of tokens.

Gate's and up's weights are multiplied as one. Widths are padded with zeros to whole blocks.
Tokens are never copied for that: the quantizers pad the side that a weight's gradient sums over.
Where the routes give them, our kernels multiply by the weights. cuBLAS makes their gradients.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.errors import NotPrebuiltError
from cake_jit.families.fp8_gemm import steps
from cake_jit.families.fp8_gemm.call import BLOCK, Tokens, Weight
from cake_jit.families.gated_act import op as gated_act
from cake_jit.families.gated_act import plan
from cake_jit.families.gated_mlp import fp8_gates, recipes
from cake_jit.families.gated_mlp.call import Needs, Settings, Weights
from cake_jit.families.gated_mlp.recipes import Factor
from cake_jit.formats import E4M3, ceil_div
from cake_jit.ops.op import Op
from cake_jit.quantized import Quantized
from cake_jit.settings import log


def new_projected(x: Tensor, weights: Weights, tokens: int) -> Tensor:
    return x.new_empty(torch.sym_max(tokens, 1), 2 * _whole(weights.down_weight.shape[1]))


class Fp8Mlp:
    def __init__(self, x: Tensor, weights: Weights, settings: Settings) -> None:
        self._x, self._weights, self._settings = x, weights, settings
        self._tokens = max(len(x), 1)  # the scaled GEMM takes no empty matrix
        self._recipe, self._width = recipes.recipe_for(x.device), weights.down_weight.shape[1]
        self._has_square_blocks = self._recipe.weight_format == "fp8_block_2d"
        gating = steps.Gating(settings.activation, settings.match_eager)
        self._has_kernels = self._has_square_blocks and _has_kernels(
            x.device, x.dtype, self._tokens, _whole(self._width), gating
        )
        if self._has_kernels:
            self._recipe = self._recipe._replace(row_multiple=1)

    def forward(self, keep: bool) -> tuple[Tensor, Tensor | None]:
        """The result, and if `keep` gate and up."""
        weights = self._weights
        out, down_bias = len(weights.down_weight), weights.down_bias
        if self._has_kernels:
            projected = new_projected(self._x, weights, self._tokens) if keep else None
            x, gate_up = self._x_tokens(), Weight(*self._gate_up(False)[:2])
            biases = self._gate_up_bias(), None
            hidden = fp8_gates.gate_up(
                x, gate_up, None, biases, self._settings, projected, self._x.dtype
            )
        else:
            projected = self.project()
            q = self._gated(gated_act.ACTIVATE_QUANTIZE, projected, None, True, False)
            hidden = _rows_of(q)
        if down_bias is not None and out != _whole(out):
            down_bias = pad(down_bias, (0, _whole(out) - out))
        result = self._linear(hidden, self._weight(_padded(weights.down_weight), False), down_bias)
        return result[: len(self._x), :out], projected if keep else None

    def project(self) -> Tensor:
        return self._linear(self._x_tokens(), self._gate_up(False), self._gate_up_bias())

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
            hidden_grad = self._linear(_rows_of(q), down)
            found |= self._through_gates(projected, hidden_grad, needs)
        return found

    def _through_gates(self, projected: Tensor, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        found, format, (tokens, hidden) = {}, self._recipe.format, self._x.shape
        for_weights = needs.gate_weight or needs.up_weight
        if needs.x or for_weights:
            q = self._gated(gated_act.BACKWARD_QUANTIZE, projected, grad, needs.x, for_weights)
        if needs.x:
            result = self._linear(_rows_of(q), self._gate_up(True))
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

    def _x_tokens(self) -> Tokens:
        return _rows_of(self._quantize(self._x, True, False))

    def _gate_up(self, transposed: bool) -> Factor:
        gate, up = self._weights[:2]
        if up is None or not self._has_square_blocks or up.shape != tuple(map(_whole, up.shape)):
            return self._weight(_padded(self._stack(gate, up)), transposed)
        if transposed:
            # The quantizer writes dense transposes only. Their codes are joined eight at a time.
            parts = [self._weight(each, True) for each in (gate, up)]
            words = torch.cat([each.codes.view(torch.int64) for each in parts], 1)
            scales = torch.cat([each.scales for each in parts], 1)
            return Factor(words.view(E4M3), scales, self._recipe.weight_format)
        rows, cols = 2 * len(up), up.shape[1]
        codes = up.new_empty(rows, cols, dtype=E4M3)
        scales = up.new_empty(rows // BLOCK, cols // BLOCK, dtype=torch.float32)
        settings = plan.Settings(format=self._recipe.weight_format)
        for weight, half in zip((gate, up), Weight(codes, scales).halves(), strict=True):
            gated_act.QUANTIZE.run(_args(weight, None, settings), (half.codes, None, half.scales))
        return Factor(codes, scales, settings.format)

    def _gate_up_bias(self) -> Tensor | None:
        gate, up = self._weights.gate_bias, self._weights.up_bias
        return None if gate is None and up is None else self._stack(gate, up)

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

    def _linear(self, x: Tokens, weight: Factor, bias: Tensor | None = None) -> Tensor:
        if not self._has_kernels:
            assert x.scales is not None
            result = self._gemm(Factor(x.values, x.scales, self._recipe.format), weight)[
                : self._tokens
            ]
            return result if bias is None else result.add_(bias)
        result = self._x.new_empty(self._tokens, len(weight.codes))
        steps.linear(x, Weight(weight.codes, weight.scales), bias, result)
        return result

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
        settings = settings._replace(format=self._recipe.format, pad_to=BLOCK)
        rows = ceil_div(len(x), self._recipe.row_multiple) * self._recipe.row_multiple
        if rows == len(x) or not settings.rowwise:
            return Quantized(*op.run(_args(x, grad, settings))[:4])
        codes = x.new_empty(rows, width, dtype=E4M3)
        scales = x.new_empty(width // BLOCK, rows, dtype=torch.float32).t()
        args = _args(x, grad, settings._replace(scale_layout="column_major_aligned"))
        _, col_output, _, col_scales, _ = op.run(args, (codes[: len(x)], None, scales[: len(x)]))
        return Quantized(codes, col_output, scales, col_scales)


@functools.lru_cache(4096)
def _has_kernels(
    device: torch.device, dtype: torch.dtype, tokens: int, width: int, gating: steps.Gating
) -> bool:
    """A cache that was built from an older usage record lacks them, and must keep serving."""
    try:
        sizes = device, dtype, tokens, width
        gate_up = steps.kernel_for("fp8_decode.gate_up", *sizes, gating)
        return bool(gate_up and steps.kernel_for("fp8_decode.linear", *sizes))
    except NotPrebuiltError:
        _warn_not_prebuilt()
        return False


@functools.cache
def _warn_not_prebuilt() -> None:
    log.warning("precision='fp8' runs on cuBLAS alone, as the fp8_decode forms are not prebuilt")


def _rows_of(q: Quantized) -> Tokens:
    return Tokens(q.row_output, q.row_scales)


def _args(x: Tensor, grad: Tensor | None, settings: plan.Settings) -> tuple[object, ...]:
    """For the ops of `gated_act`."""
    return x, None, grad, None, None, None, None, settings


def _whole(size: int) -> int:
    """Never zero, which the scaled GEMM does not take."""
    blocks: int = torch.sym_max(ceil_div(size, BLOCK), 1)
    return blocks * BLOCK


def _padded(matrix: Tensor, rows: int | None = None) -> Tensor:
    """To whole blocks, or to `rows` of whole blocks."""
    height, width = matrix.shape
    below, beside = (rows or _whole(height)) - height, _whole(width) - width
    return pad(matrix, (0, beside, 0, below)) if below or beside else matrix
