"""Experts in 16 bits and in block FP8, as the experts class of vLLM's modular kernel."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.platforms import current_platform

from cake_jit.activation import Activation
from cake_jit.errors import Refusal
from cake_jit.families.fp8_gemm.call import BLOCK, Weight
from cake_jit.families.fp8_gemm.steps import experts_linear
from cake_jit.families.moe_experts import fp8, steps
from cake_jit.families.moe_experts.call import Settings
from cake_jit.families.moe_route.op import MAX_EXPERTS
from cake_jit.families.moe_rows.op import combine, sort
from cake_jit.integrations.vllm.host import (
    Change,
    Host,
    expect_class,
    expect_parameters,
    is_moe,
)
from cake_jit.integrations.vllm.parts import ACTIVATIONS, experts_forms
from cake_jit.ops.views import aligned

_SETTINGS = {kind: Settings(Activation(kind)) for kind in ACTIVATIONS}


is_candidate = is_moe


def plan(module: Any, host: Host) -> Change:
    layer = module.routed_experts
    method, config, parallel = (
        layer.quant_method,
        layer.moe_config,
        layer.moe_config.moe_parallel_config,
    )
    expect_class(method, UnquantizedFusedMoEMethod, Fp8MoEMethod)
    expect_parameters(FusedMoEExpertsModular.apply, CakeJitExperts.apply)
    is_fp8 = isinstance(method, Fp8MoEMethod)
    # With that backend, vLLM leaves the weights as the checkpoint has them.
    attribute = "fp8_backend" if is_fp8 else "unquantized_backend"
    triton = Fp8MoeBackend.TRITON if is_fp8 else UnquantizedMoeBackend.TRITON
    if host.config.kernel_config.moe_backend != "auto":
        raise Refusal("a MoE backend was asked for")
    if current_platform.is_cpu():
        raise Refusal("vLLM repacks weights on the CPU")
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        raise Refusal(f"tokens are exchanged by {parallel.all2all_backend}")
    _expect_plain(layer, config)
    _expect_sizes(config, method.moe_block_shape if is_fp8 else None)

    def apply() -> None:
        setattr(method, attribute, triton)
        method.experts_cls = CakeJitExperts

    activation = _SETTINGS[layer.activation.value].activation
    return Change(experts_forms(host.dtype, is_fp8, activation), [apply])


def _expect_plain(layer: Any, config: Any) -> None:
    adjustments = config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta
    if layer.activation.value not in _SETTINGS or any(each is not None for each in adjustments):
        raise Refusal(f"their activation, {layer.activation.value}, is not a plain gated one")
    if config.has_bias or layer.apply_router_weight_on_input:
        raise Refusal("they have biases, or weight their inputs")
    if config.use_deferred_moe_finalize:
        raise Refusal("the model sums their results itself")


def _expect_sizes(config: Any, blocks: list[int] | None) -> None:
    widths = config.hidden_dim, config.intermediate_size_per_partition
    if widths != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded):
        raise Refusal("vLLM has padded them for its own kernels")
    if blocks is not None and list(blocks) != [BLOCK, BLOCK]:
        raise Refusal("tensor parallelism splits their blocks of scales")
    multiple = 8 if blocks is None else BLOCK
    if any(width % multiple for width in widths) or config.num_local_experts > MAX_EXPERTS:
        raise Refusal(f"they are too many, or {multiple} does not divide their widths")


class CakeJitExperts(TritonExperts):  # type: ignore[misc]
    """Takes the weights that its base does, and leaves to it a model that hooks its last GEMM."""

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def workspace_shapes(self, *args: Any, **keywords: Any) -> Any:
        first, second, output = super().workspace_shapes(*args, **keywords)
        return ((0,), (0,), output) if self.post_gemm2_hook is None else (first, second, output)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> Any:
        if self.post_gemm2_hook is not None:
            tensors = output, hidden_states, w1, w2, topk_weights, topk_ids
            rest = expert_map, a1q_scale, a2_scale, workspace13, workspace2, expert_tokens_meta
            return super().apply(*tensors, activation, global_num_experts, *rest, False)
        x, settings = aligned(hidden_states), _SETTINGS[activation.value]
        order = sort(topk_ids, w1.shape[0], expert_map)
        if w1.dtype == torch.float8_e4m3fn:
            gate_up, down = Weight(w1, self.w1_scale), Weight(w2, self.w2_scale)
            codes, _ = fp8.gate_up(x, gate_up, None, order, settings, keep=False)
            rows = experts_linear(codes, down, None, order, x.dtype)
        else:
            hidden, _ = steps.gate_up(x, w1, None, order, settings, keep=False)
            rows = steps.down(hidden, w2, None, order)
        combine(rows, order, topk_weights.float(), output)
        return None
