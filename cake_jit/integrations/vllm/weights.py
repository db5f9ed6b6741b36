"""vLLM's linear layers, and the kernel class through which those in block FP8 run ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.platforms import current_platform

from cake_jit.errors import Refusal
from cake_jit.families.fp8_gemm.op import fp8_linear
from cake_jit.families.fp8_gemm.steps import can_address
from cake_jit.integrations.vllm.host import Host, expect_class, expect_parameters


def is_fp8(layer: Any) -> bool:
    return bool(layer.weight.dtype == torch.float8_e4m3fn)


def expect_plain_weight(layer: Any, host: Host) -> None:
    """One that our GEMMs can read once it is loaded."""
    expect_class(getattr(layer, "quant_method", layer), UnquantizedLinearMethod, Fp8LinearMethod)
    kernels = host.config.kernel_config
    if kernels.linear_backend != "auto" or kernels.linear_backend_per_quant:
        raise Refusal("a linear backend was asked for")
    if current_platform.is_cpu():
        raise Refusal("vLLM repacks weights on the CPU")
    if not is_fp8(layer):
        return
    if not isinstance(kernel := layer.quant_method.fp8_linear, Fp8BlockScaledMMLinearKernel):
        raise Refusal(f"vLLM repacks its weights for {type(kernel).__name__}")
    if layer.weight_scale_inv.dtype != torch.float32 or not can_address(layer.weight):
        raise Refusal("its FP8 weights have scales or widths that our kernels do not take")


def pair_of(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.weight, layer.weight_scale_inv


class CakeJitFp8Kernel(Fp8BlockScaledMMLinearKernel):  # type: ignore[misc]
    """It leaves the weights as the checkpoint has them, and quantizes its own input."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return fp8_linear(A, (B, Bs))


def with_our_kernel(layer: Any) -> Callable[[], None]:
    """What gives it to a layer in FP8."""
    method = layer.quant_method
    expect_parameters(
        Fp8BlockScaledMMLinearKernel.apply_block_scaled_mm, CakeJitFp8Kernel.apply_block_scaled_mm
    )
    return partial(setattr, method, "fp8_linear", CakeJitFp8Kernel(method.fp8_linear.config))
