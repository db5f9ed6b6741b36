"""The gated MLP, with its activation, and in FP8 that one's quantization, inside the GEMM."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from cake_jit.activation import Activation
from cake_jit.errors import Refusal
from cake_jit.families.gated_mlp.op import gated_mlp
from cake_jit.integrations.vllm import fp8
from cake_jit.integrations.vllm.host import Change, Host, expect_class, has_children, override
from cake_jit.integrations.vllm.parts import mlp_forms
from cake_jit.integrations.vllm.weights import (
    expect_plain_weight,
    is_fp8,
)
from cake_jit.integrations.vllm.wiring import Opaque, expect_wiring


def is_candidate(module: Any) -> bool:
    return has_children(module, "gate_up_proj", "act_fn", "down_proj")


def plan(module: Any, host: Host) -> Change:
    gate_up, down = layers = module.gate_up_proj, module.down_proj
    expect_class(gate_up, MergedColumnParallelLinear)
    expect_class(_activation_of(module), SiluAndMul, GeluAndMul)
    expect_class(down, RowParallelLinear)
    _expect_usual_wiring(module)
    for layer in layers:
        expect_plain_weight(layer, host)
        if layer.bias is not None or is_fp8(layer) != is_fp8(down):
            raise Refusal("it has a bias, or just one weight in FP8")
    if gate_up.gather_output or not down.input_is_parallel:
        raise Refusal("its ranks exchange gate and up")
    steps = [partial(fp8.take_kernel, layer) for layer in layers if is_fp8(layer)]
    uses = mlp_forms(host.dtype, is_fp8(down), Activation(_kind(module)))
    return Change(uses, [*steps, partial(override, module, "forward", _forward)])


def _activation_of(module: Any) -> Any:
    """In a model of transformers, vLLM wraps it, and tells it which layer comes next."""
    return getattr(module.act_fn, "act", module.act_fn)


def _expect_usual_wiring(module: Any) -> None:
    is_wrapped = _activation_of(module) is not module.act_fn
    if is_wrapped and type(module.act_fn).__name__ != "ActAndMulQuant":
        raise Refusal(f"it has a {type(module.act_fn).__name__}")
    projected, result = Opaque(), Opaque()

    def usual(self: Any, x: Any) -> Any:
        self.gate_up_proj(x)
        hidden = self.act_fn(projected, self.down_proj) if is_wrapped else self.act_fn(projected)
        self.down_proj(hidden)
        return result

    results = {
        "gate_up_proj": (projected, None) if module.gate_up_proj.return_bias else projected,
        "act_fn": Opaque(),
        "down_proj": (result, None) if module.down_proj.return_bias else result,
    }
    expect_wiring(module, usual, (Opaque(),), results)


def _kind(module: Any) -> str:
    activation = _activation_of(module)
    if isinstance(activation, SiluAndMul):
        return "silu"
    return "gelu_tanh" if activation.approximate == "tanh" else "gelu"


def _forward(self: Any, x: Tensor) -> Any:
    gate_up, down = self.gate_up_proj, self.down_proj
    tokens, kind = x.flatten(0, -2), _kind(self)
    if is_fp8(down):
        y = fp8.mlp(tokens, gate_up, down, kind)
    else:
        y = gated_mlp(tokens, gate_up.weight.data, None, down.weight.data, activation=kind)
    if down.reduce_results and down.tp_size > 1:
        y = tensor_model_parallel_all_reduce(y)
    return y.view(*x.shape[:-1], y.shape[-1])
