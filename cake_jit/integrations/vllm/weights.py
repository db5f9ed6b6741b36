"""Which of vLLM's linear layers have weights that our GEMMs can read."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from cake_jit.errors import Refusal
from cake_jit.families.fp8_gemm.steps import can_address
from cake_jit.integrations.vllm import fp8
from cake_jit.integrations.vllm.host import Host, expect_class

_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, Fp8LinearMethod)


def is_fp8(layer: Any) -> bool:
    return bool(layer.weight.dtype == torch.float8_e4m3fn)


def expect_plain_weight(layer: Any, host: Host) -> None:
    expect_class(getattr(layer, "quant_method", layer), *_METHODS)
    kernels = host.config.kernel_config
    if kernels.linear_backend != "auto" or kernels.linear_backend_per_quant:
        raise Refusal("a linear backend was asked for")
    if current_platform.is_cpu():
        raise Refusal("vLLM repacks weights on the CPU")
    if not is_fp8(layer):
        return
    kernel = type(layer.quant_method.fp8_linear)
    if not hasattr(kernel, "apply_block_scaled_mm"):
        raise Refusal(f"vLLM repacks its weights for {kernel.__name__}")
    fp8.expect_kernel(layer)
    if layer.weight_scale_inv.dtype != torch.float32 or not can_address(layer.weight):
        raise Refusal("its FP8 weights have scales or widths that our kernels do not take")
