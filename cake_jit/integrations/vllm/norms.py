"""RMSNorm with the residual's addition: module by module, or by a pass if vLLM compiles."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import CompilationMode
from vllm.model_executor.layers.layernorm import RMSNorm

from cake_jit.errors import Refusal
from cake_jit.families.rms_norm.op import add_rms_norm, rms_norm
from cake_jit.integrations.vllm.host import (
    Change,
    Host,
    expect_methods,
    expect_parameters,
    override,
)
from cake_jit.integrations.vllm.norm_pass import NormPass
from cake_jit.integrations.vllm.parts import norm_forms

_PASS_KEY = "cake_jit_norm_pass"  # in `additional_config`


def is_candidate(module: Any) -> bool:
    return isinstance(module, RMSNorm)


def plan(norm: Any, host: Host) -> Change:
    expect_plain_norm(norm, host)
    compilation, uses = host.config.compilation_config, norm_forms(host.dtype, quantizes=False)
    if compilation.mode == CompilationMode.NONE:
        expect_parameters(RMSNorm.forward_native, _forward)
        return Change(uses, [lambda: override(norm, "_forward_method", _forward)])
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        raise Refusal("it compiles without its Inductor passes")
    if not host.fp8:
        raise Refusal("with nothing to quantize, Inductor's round the residual less often")

    def apply() -> None:
        _hook_pass_manager()
        host.config.additional_config = {**host.config.additional_config, _PASS_KEY: True}

    return Change(uses + norm_forms(host.dtype, quantizes=True), [apply])


def expect_plain_norm(norm: Any, host: Host) -> None:
    expect_methods(norm, RMSNorm, "forward_native", "forward_cuda")
    if norm.variance_size_override or not norm.has_weight:
        raise Refusal("a norm has no weight, or takes a part of its row")
    if norm.weight.dtype != host.config.model_config.dtype:
        raise Refusal(f"a norm's weight is {norm.weight.dtype}")


def _forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """As in vLLM, the sum is normalized before it is rounded."""
    weight, eps = self.weight.data, self.variance_epsilon
    if x.dtype != weight.dtype or (residual is not None and residual.dtype != x.dtype):
        return self.forward_native(x, residual)
    if residual is None:
        return rms_norm(x, weight, eps)
    return add_rms_norm(x, residual, weight, eps, round_sum=False)


@functools.cache
def _hook_pass_manager() -> None:
    """`post_grad_custom_post_pass` would do, but it is read before the model is known."""
    configure: Callable[[Any, Any], None] = PostGradPassManager.configure

    def configure_with_norms(self: Any, config: Any) -> None:
        configure(self, config)
        if isinstance(config.additional_config, dict) and _PASS_KEY in config.additional_config:
            self.add(NormPass(config.model_config.dtype))

    PostGradPassManager.configure = configure_with_norms
