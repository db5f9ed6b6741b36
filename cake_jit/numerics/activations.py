"""Gated activations on FP32 tensors. Each step is one operation, as docs/numerics.md lists them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.numerics.arithmetic import fma

_LOG2_E = math.log2(math.e)
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
# log2 of the normal distribution's tail, from the highest power down.
_TAIL = [-8.90447211e-07, 1.53856599e-05, -7.08789885e-05, -0.000411364541, 0.00740502309]
_TAIL += [-0.0527119152, -0.459147096, -1.15111077, -1.0]

Step = Callable[[Tensor], Tensor]


class Gated:
    """f(gate) * up and its gradients. `step` rounds what eager PyTorch would store."""

    def __init__(self, gate: Tensor, up: Tensor, by: Activation, step: Step) -> None:
        self._up, self._by, self._step = up, by, step
        self._scaled = g = step(gate * by.gate_scale)
        self._limit = None if by.limit is None else step(gate.new_full([], by.limit))
        if self._limit is not None:
            g, up = g.minimum(self._limit), up.minimum(self._limit).maximum(-self._limit)
        self._factor = step(up + by.up_offset) if by.up_offset else up
        if by.kind == "silu":
            act, self._slope = _silu(g, by.alpha, step if by.alpha != 1 else lambda x: x)
        else:
            act, self._slope = _CURVES[by.kind](g)
        self._act = step(act)
        self.result = self._act * self._factor

    def gradients(self, grad: Tensor, match_eager: bool) -> tuple[Tensor, Tensor]:
        slope, step = self._slope(), self._step
        g_grad = slope * step(grad * self._factor) if match_eager else slope * grad * self._factor
        gate_grad, up_grad = step(g_grad) * self._by.gate_scale, self._act * grad
        if self._limit is not None:
            gate_grad = gate_grad.where(self._scaled <= self._limit, 0)
            up_grad = up_grad.where(self._up.abs() <= self._limit, 0)
        return gate_grad, up_grad


def silu(g: Tensor) -> Tensor:
    return _silu(g, 1, lambda x: x)[0]


# Each returns f(g), and a function for its slope.


def _silu(g: Tensor, alpha: float, step: Step) -> tuple[Tensor, Callable[[], Tensor]]:
    s = step(_logistic(step(g * alpha) * -_LOG2_E))
    act = g * s
    return act, lambda: fma(act * alpha, 1 - s, s)


def _gelu_tanh(g: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    square = g * g
    s = _logistic(g * fma(square, -_LOG2_E * _CUBIC, -_LOG2_E * _LINEAR))
    act = g * s
    return act, lambda: fma(act * (1 - s), fma(square.clamp(max=2**20), 3 * _CUBIC, _LINEAR), s)


def _gelu(g: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    exponent = torch.full_like(g, _TAIL[0])
    for coefficient in _TAIL[1:]:
        exponent = fma(exponent, g.abs(), coefficient)
    tail = _exp2(exponent)
    below = tail.where(g <= 0, 1 - tail)

    def slope() -> Tensor:
        density = _exp2(fma(g * g, -_LOG2_E / 2, -math.log2(2 * math.pi) / 2))
        return fma(g, density, below)

    return g * below, slope


def _relu(g: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    return g.masked_fill(g <= 0, 0), lambda: torch.ones_like(g).masked_fill(g <= 0, 0)


def _relu2(g: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    positive, _ = _relu(g)
    return positive * positive, lambda: positive * 2


_CURVES = {"gelu_tanh": _gelu_tanh, "gelu": _gelu, "relu": _relu, "relu2": _relu2}


def _exp2(t: Tensor) -> Tensor:
    power = t.exp2() if t.is_cuda else t.double().exp2().float()
    return power.masked_fill(t < -126, 0)


def _logistic(t: Tensor) -> Tensor:
    return (1 + _exp2(t)).reciprocal()
