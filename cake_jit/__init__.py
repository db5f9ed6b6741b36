"""GPU kernels for LLM serving and training that compile on first call.

Public names are imported when they are first used, so importing the package costs nothing.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # type checkers take this as true; `typing` is too slow to import
if TYPE_CHECKING:
    import cake_jit.losses
    import cake_jit.nn
    import cake_jit.reference  # noqa: F401
    from cake_jit.activation import Activation
    from cake_jit.errors import (
        BuildError,
        CakeJitError,
        NotPrebuiltError,
        RouteError,
        ToolchainError,
    )
    from cake_jit.families.cross_entropy.op import cross_entropy, linear_cross_entropy
    from cake_jit.families.divergence.op import divergence, linear_divergence
    from cake_jit.families.embedding.op import embedding
    from cake_jit.families.fp8_gemm.op import fp8_linear
    from cake_jit.families.gated_act.dequantize import dequantize
    from cake_jit.families.gated_act.op import (
        gated_act,
        gated_act_quantize,
        gated_act_quantize_backward,
        quantize,
        silu_and_mul_mxfp8_quantize,
        silu_and_mul_mxfp8_quantize_backward,
    )
    from cake_jit.families.gated_act.ungated import act, act_quantize, act_quantize_backward
    from cake_jit.families.gated_mlp.op import gated_mlp
    from cake_jit.families.group_norm.op import group_norm
    from cake_jit.families.log_probs.call import TokenStats
    from cake_jit.families.log_probs.op import linear_log_probs, token_log_probs
    from cake_jit.families.moe_experts.op import moe_experts
    from cake_jit.families.moe_route.op import moe_route
    from cake_jit.families.neighborhood_attention.op import neighborhood_attention
    from cake_jit.families.reproducible_linear.op import reproducible_linear
    from cake_jit.families.rms_norm.layer_norm import add_layer_norm, layer_norm
    from cake_jit.families.rms_norm.op import (
        add_rms_norm,
        add_rms_norm_quantize,
        rms_norm,
        rms_norm_quantize,
    )
    from cake_jit.families.rope.op import norm_rope, rope
    from cake_jit.families.softmax.multi_token import multi_token_attention
    from cake_jit.families.softmax.op import log_softmax, softmax, sparsemax
    from cake_jit.nn.report import PatchReport
    from cake_jit.ops.workload import Workload
    from cake_jit.patching import patch, unpatch
    from cake_jit.quantized import Quantized
    from cake_jit.routing.dispatch import find, load
    from cake_jit.routing.prewarm import Prewarmed, prewarm
    from cake_jit.routing.support import Support, is_supported
    from cake_jit.routing.table import Route, route
    from cake_jit.warming import warmup

__all__ = [
    "Activation",
    "BuildError",
    "CakeJitError",
    "NotPrebuiltError",
    "PatchReport",
    "Prewarmed",
    "Quantized",
    "Route",
    "RouteError",
    "Support",
    "TokenStats",
    "ToolchainError",
    "Workload",
    "act",
    "act_quantize",
    "act_quantize_backward",
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "cross_entropy",
    "dequantize",
    "divergence",
    "embedding",
    "find",
    "fp8_linear",
    "gated_act",
    "gated_act_quantize",
    "gated_act_quantize_backward",
    "gated_mlp",
    "group_norm",
    "is_supported",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "load",
    "log_softmax",
    "moe_experts",
    "moe_route",
    "multi_token_attention",
    "neighborhood_attention",
    "norm_rope",
    "patch",
    "prewarm",
    "quantize",
    "reproducible_linear",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "route",
    "silu_and_mul_mxfp8_quantize",
    "silu_and_mul_mxfp8_quantize_backward",
    "softmax",
    "sparsemax",
    "token_log_probs",
    "unpatch",
    "warmup",
]

_NAMES = {
    "activation": ["Activation"],
    "errors": ["BuildError", "CakeJitError", "NotPrebuiltError", "RouteError", "ToolchainError"],
    "families.cross_entropy.op": ["cross_entropy", "linear_cross_entropy"],
    "families.divergence.op": ["divergence", "linear_divergence"],
    "families.embedding.op": ["embedding"],
    "families.fp8_gemm.op": ["fp8_linear"],
    "families.gated_act.dequantize": ["dequantize"],
    "families.gated_act.op": [
        "gated_act",
        "gated_act_quantize",
        "gated_act_quantize_backward",
        "quantize",
        "silu_and_mul_mxfp8_quantize",
        "silu_and_mul_mxfp8_quantize_backward",
    ],
    "families.gated_act.ungated": ["act", "act_quantize", "act_quantize_backward"],
    "families.gated_mlp.op": ["gated_mlp"],
    "families.group_norm.op": ["group_norm"],
    "families.log_probs.call": ["TokenStats"],
    "families.log_probs.op": ["linear_log_probs", "token_log_probs"],
    "families.moe_experts.op": ["moe_experts"],
    "families.moe_route.op": ["moe_route"],
    "families.neighborhood_attention.op": ["neighborhood_attention"],
    "families.reproducible_linear.op": ["reproducible_linear"],
    "families.rms_norm.layer_norm": ["add_layer_norm", "layer_norm"],
    "families.rms_norm.op": [
        "add_rms_norm",
        "add_rms_norm_quantize",
        "rms_norm",
        "rms_norm_quantize",
    ],
    "families.rope.op": ["norm_rope", "rope"],
    "families.softmax.multi_token": ["multi_token_attention"],
    "families.softmax.op": ["log_softmax", "softmax", "sparsemax"],
    "patching": ["patch", "unpatch"],
    "nn.report": ["PatchReport"],
    "ops.workload": ["Workload"],
    "quantized": ["Quantized"],
    "routing.dispatch": ["find", "load"],
    "routing.prewarm": ["Prewarmed", "prewarm"],
    "routing.support": ["Support", "is_supported"],
    "routing.table": ["Route", "route"],
    "warming": ["warmup"],
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}
_SUBMODULES = ("losses", "nn", "reference")  # not in __all__, where `nn` would shadow torch's

if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return __import__(f"cake_jit.{name}", fromlist=["__all__"])
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'cake_jit' has no attribute {name!r}")
        module = __import__(f"cake_jit.{_MODULE_OF[name]}", fromlist=[name])
        globals()[name] = value = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
