"""Attention's projections, the routers' GEMMs and the head. In 16 bits, only for few tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from cake_jit.families.gated_mlp import kernels
from cake_jit.integrations.vllm import fp8
from cake_jit.integrations.vllm.host import (
    Change,
    Host,
    expect_parameters,
    has_children,
    is_moe,
    override,
)
from cake_jit.integrations.vllm.parts import linear_forms
from cake_jit.integrations.vllm.weights import expect_plain_weight, is_fp8
from cake_jit.ops.composite import CompositeOp


def is_candidate(module: Any) -> bool:
    return bool(_layers_of(module))


def plan(module: Any, host: Host) -> Change:
    layers = _layers_of(module)
    steps = [_step(layer, host) for layer in layers]
    return Change([use for each in layers for use in linear_forms(host.dtype, is_fp8(each))], steps)


def _layers_of(module: Any) -> list[Any]:
    if has_children(module, "qkv_proj", "attn", "o_proj"):
        return [module.qkv_proj, module.o_proj]
    if is_moe(module) and has_children(module, "gate"):
        return [module.gate]
    return [module] if isinstance(module, ParallelLMHead) else []


def _step(layer: Any, host: Host) -> Callable[[], None]:
    expect_plain_weight(layer, host)
    if is_fp8(layer):
        return partial(fp8.take_kernel, layer)
    expect_parameters(type(layer.quant_method).apply, _apply)
    return partial(override, layer.quant_method, "apply", _apply)


def _apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    return _LINEAR(x, layer.weight.data, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An op, since a compiled graph serves any number of tokens."""
    if x.dim() == 2 and x.dtype == weight.dtype != torch.float32:
        out = _linear_fake(x, weight, bias)
        if kernels.down(x, weight, bias, out):
            return out
    return torch.nn.functional.linear(x, weight, bias)


def _linear_fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


_LINEAR = CompositeOp("_vllm_linear", _linear, _linear_fake)
