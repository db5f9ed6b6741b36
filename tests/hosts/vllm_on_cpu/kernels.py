"""PyTorch in the place of the CUDA and Triton kernels, under vLLM's own layers and classes."""

import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn.functional import silu
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.utils.math_utils import next_power_of_2

FP8 = torch.float8_e4m3fn
# vLLM's passes for Inductor look these up, though no graph here calls them.
NAMED_BY_PASSES = (
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul_quant",
)


def install():
    for name in NAMED_BY_PASSES:
        torch.library.define(f"_C::{name}", "() -> ()")
    SiluAndMul.op = torch.ops._C.silu_and_mul
    batch_invariant.enable_batch_invariant_mode = lambda: None
    RMSNorm.forward_cuda = RMSNorm.forward_native  # they differ only in that mode

    fp8_utils._per_token_group_quant_fp8 = _QuantizeKernel()
    fp8_utils.triton.next_power_of_2 = next_power_of_2
    fp8_utils.w8a8_triton_block_scaled_mm = _block_scaled_mm
    renamed = getattr(linear, "TritonFp8BlockLinearKernel", None)  # from vLLM 0.36
    kernel = renamed or linear.TritonFp8BlockScaledMMKernel
    kernel.is_supported = classmethod(lambda *_: (True, None))
    linear.register_linear_kernel(kernel, current_platform._enum, "fp8_block")

    TritonExperts._supports_current_device = staticmethod(lambda: True)
    TritonExperts.apply = _experts
    unquantized._get_priority_backends = lambda _: [unquantized.UnquantizedMoeBackend.TRITON]


def _gated(x):
    gate, up = x.float().chunk(2, -1)
    return silu(gate) * up


def _quantized(x, group):
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / 448
    return (groups / scales[..., None]).clamp(-448, 448).flatten(-2).to(FP8), scales


def _block_scaled_mm(x, weight, x_scales, weight_scales, block, dtype):
    (n, k), (rows, columns) = weight.shape, block
    weight_scales = weight_scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    x = x.float() * x_scales.repeat_interleave(columns, -1)
    return (x @ (weight.float() * weight_scales[:n, :k]).T).to(dtype)


@custom_op("_C::silu_and_mul", mutates_args=["result"])
def _silu_and_mul(result: Tensor, input: Tensor) -> None:
    result.copy_(_gated(input))


@custom_op("vllm_on_cpu::quantize", mutates_args=["values", "scales"])
def _quantize(x: Tensor, values: Tensor, scales: Tensor, group: int) -> None:
    for out, result in zip((values, scales), _quantized(x, group), strict=True):
        out.copy_(result)


class _QuantizeKernel:
    def __getitem__(self, grid):
        return lambda x, values, scales, group, *_, **__: _quantize(x, values, scales, group)


@custom_op("_moe_C::topk_softmax", mutates_args=["weights", "ids", "rows"])
def _topk_softmax(
    weights: Tensor,
    ids: Tensor,
    rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    assert bias is None
    ranked = logits.float().softmax(-1).sort(descending=True, stable=True)
    best, chosen = (each[:, : ids.size(1)] for each in ranked)
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)
    if is_padding is not None:
        ids[is_padding] = -1


def _experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **call):
    assert call["activation"].value == "silu" and not call["apply_router_weight_on_input"]
    assert self.w1_bias is None
    if call["expert_map"] is not None:
        topk_ids = call["expert_map"][topk_ids].where(topk_ids >= 0, -1)
    total, dtype = torch.zeros(output.shape), output.dtype
    for expert in range(len(w1)):
        tokens, choices = torch.where(topk_ids == expert)
        x = hidden_states[tokens]
        if self.quant_config.use_fp8_w8a8:
            block, x_scales = self.block_shape, call["a1q_scale"][tokens]
            both = _block_scaled_mm(x, w1[expert], x_scales, self.w1_scale[expert], block, dtype)
            x, x_scales = _quantized(_gated(both), block[1])
            y = _block_scaled_mm(x, w2[expert], x_scales, self.w2_scale[expert], block, torch.float)
        else:
            y = _gated(x @ w1[expert].T).to(dtype).float() @ w2[expert].float().T
        total.index_add_(0, tokens, (y * topk_weights[tokens, choices, None]).to(dtype).float())
    output.copy_(total)
