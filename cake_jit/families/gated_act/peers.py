"""How other libraries do this family's work, with SiLU in BF16."""

import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from cake_jit.ops.benchmark import compiled, external
from cake_jit.ops.workload import Function, Shape

liger = external("liger_kernel.ops.swiglu:LigerFusedGateUpSiLUMulFunction.apply")


def of_form(form: str, shape: Shape) -> dict[str, Function]:
    peers: dict[str, Function] = {"SGLang": _sglang} if form.endswith("mxfp8_fwd_row") else {}
    # Each shape takes seconds to compile, so those of decoding are left out.
    if form.endswith(("mxfp8_fwd_row", "mxfp8_fwd_both")) and shape[0] >= 128:
        torchao = functools.cache(lambda: _compiled(_torchao(), form.endswith("both")))
        peers["torchao compiled"] = lambda x, *_: torchao()(x)
    return peers


def fp8(format: str, colwise: bool = False) -> dict[str, Function]:
    def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
        blocks = matrix.float().unflatten(1, (-1, 128) if format == "fp8_block" else (1, -1))
        scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
        return (blocks * scales.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn), scales

    return {"torch.compile": _compiled(quantize, colwise)}


def _compiled(quantize: Function, colwise: bool) -> Function:
    """The activation in FP32, or with `grad` its gradient, and then `quantize` for each side."""

    def swiglu(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def function(x: Tensor, grad: Tensor | None = None) -> Any:
        if grad is None:
            values = swiglu(x.float()).bfloat16()
        else:
            values = torch.func.vjp(swiglu, x.float())[1](grad.float())[0].bfloat16()
        return quantize(values), quantize(values.t().contiguous()) if colwise else None

    return compiled(function)


def _torchao() -> Function:
    mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor")
    utils = importlib.import_module("torchao.prototype.mx_formats.utils")

    def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
        scales, codes = mx.to_mx(matrix, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
        return codes, utils.to_blocked(scales.view(torch.uint8))

    return quantize


def _sglang(x: Tensor, *_: object) -> Any:
    """Its kernel needs only Triton, so the packages above it are registered but never run."""
    ops = "sglang.kernels.ops"
    for name in ("sglang", "sglang.kernels", ops, f"{ops}.activation", f"{ops}.quantization"):
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
    return external(f"{ops}.activation.swiglu_mxfp8_swizzled:silu_mul_mxfp8")(x)


def ungated(kind: str) -> dict[str, Function]:
    functional = torch.nn.functional
    if kind == "relu2":
        function = external("liger_kernel.ops.relu_squared:LigerReLUSquaredFunction.apply")
        return {"Liger": function, "eager": lambda x: x.relu().square()}
    approximate = "tanh" if kind == "gelu_tanh" else "none"
    return {
        "eager": functional.silu
        if kind == "silu"
        else functools.partial(functional.gelu, approximate=approximate)
    }
