"""Block-FP8 layers, as ops that choose their GEMM by the number of tokens.

For few tokens ours is the faster, and with the activation inside it always. For a plain GEMM of
more, DeepGEMM is, since it has tiles of many more widths; so there vLLM's call of it stays.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.utils import replace_parameter
from vllm.utils.deep_gemm import fp8_gemm_nt

from cake_jit.activation import Activation
from cake_jit.families.fp8_gemm import blocks, steps
from cake_jit.families.fp8_gemm.call import DTYPES, Tokens, Weight
from cake_jit.families.gated_mlp import fp8_gates
from cake_jit.families.gated_mlp.call import Settings
from cake_jit.integrations.vllm.host import expect_parameters, override
from cake_jit.integrations.vllm.parts import ACTIVATIONS
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.composite import CompositeOp

_MOST_STREAMED_TOKENS = 16
_SETTINGS = {kind: Settings(Activation(kind), False, "native", False) for kind in ACTIVATIONS}


def expect_kernel(layer: Any) -> None:
    expect_parameters(type(layer.quant_method.fp8_linear).apply_weights, _apply_weights)


def take_kernel(layer: Any) -> None:
    kernel = layer.quant_method.fp8_linear
    override(kernel, "apply_weights", _apply_weights)
    layer.requires_unquantized_input = True
    gemm = getattr(kernel, "fallback", kernel)  # FlashInfer's holds DeepGEMM's, for many tokens
    layer.cake_jit_has_deep_gemm = hasattr(gemm, "use_deep_gemm_e8m0")
    if layer.cake_jit_has_deep_gemm:
        gemm.use_deep_gemm_e8m0 = False  # or it would round the weights again, for no gain here
    else:
        override(kernel, "process_weights_after_loading", _keep_weights)


def mlp(x: Tensor, gate_up: Any, down: Any, activation: str) -> Any:
    weights = gate_up.weight, gate_up.weight_scale_inv, down.weight, down.weight_scale_inv
    return MLP(x, None, *weights, activation, down.cake_jit_has_deep_gemm, FLOATS[x.dtype])


def _keep_weights(self: Any, layer: Any) -> None:
    for name in "weight", "weight_scale_inv":
        replace_parameter(layer, name, getattr(layer, name).data)


def _apply_weights(
    self: Any, layer: Any, x: Tensor, bias: Tensor | None = None, **kwargs: Any
) -> Any:
    weight, has_deep_gemm = (layer.weight, layer.weight_scale_inv), layer.cake_jit_has_deep_gemm
    y = LINEAR(x.reshape(-1, x.shape[-1]), None, *weight, has_deep_gemm, FLOATS[x.dtype])
    y = y.view(*x.shape[:-1], y.shape[-1])
    return y if bias is None else y + bias


def _linear(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor,
    has_deep_gemm: bool,
    dtype: str,
) -> Tensor:
    out, tokens = _linear_fake(x, x_scales, weight, dtype), Tokens(x, x_scales)
    if has_deep_gemm and x.shape[0] > _MOST_STREAMED_TOKENS:
        fp8_gemm_nt(blocks.quantized(tokens), (weight, scales), out, is_deep_gemm_e8m0_used=False)
    else:
        steps.linear(tokens, Weight(weight, scales), None, out)
    return out


def _linear_fake(x: Tensor, _: Tensor | None, weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=DTYPES[rest[-1]])


def _mlp(
    x: Tensor,
    x_scales: Tensor | None,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation: str,
    has_deep_gemm: bool,
    dtype: str,
) -> Tensor:
    tokens, weight = Tokens(x, x_scales), Weight(gate_up, gate_up_scales)
    hidden = fp8_gates.gate_up(
        tokens, weight, None, (None, None), _SETTINGS[activation], None, DTYPES[dtype]
    )
    return _linear(*hidden, down, down_scales, has_deep_gemm, dtype)


def _mlp_fake(x: Tensor, *rest: Any) -> Tensor:
    return _linear_fake(x, None, rest[3], rest[-1])


# Both take a matrix and then its scales, which the norm before them may supply.
LINEAR = CompositeOp("_vllm_fp8_linear", _linear, _linear_fake)
MLP = CompositeOp("_vllm_fp8_mlp", _mlp, _mlp_fake)
