"""The peers' versions of forward SwiGLU + MXFP8. Each is optional."""

import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import torch


@functools.cache
def sglang():
    """`silu_mul_mxfp8`, or None. `pip install --no-deps sglang` is enough."""
    spec = importlib.util.find_spec("sglang")
    if spec is None or not torch.cuda.is_available():
        return None
    # The kernel needs only Triton, so the packages above it are stood in for and never run.
    root = Path(next(iter(spec.submodule_search_locations)))
    for folder in (
        "",
        "kernels",
        "kernels/ops",
        "kernels/ops/activation",
        "kernels/ops/quantization",
    ):
        package = types.ModuleType(".".join(("sglang", *Path(folder).parts)))
        package.__path__ = [str(root / folder)]
        sys.modules[package.__name__] = package
    module = importlib.import_module("sglang.kernels.ops.activation.swiglu_mxfp8_swizzled")
    return module.silu_mul_mxfp8


def torchao(colwise):
    """The same function from torchao's `to_mx` and `to_blocked`, not yet compiled, or None."""
    if importlib.util.find_spec("torchao") is None:
        return None
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    def quantize(matrix):
        scales, codes = to_mx(matrix, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
        return codes, to_blocked(scales.view(torch.uint8))

    def function(x):
        gate, up = x.float().chunk(2, dim=-1)
        values = (torch.nn.functional.silu(gate) * up).bfloat16()
        return quantize(values), quantize(values.t().contiguous()) if colwise else None

    return function


def liger(module):
    """A module of `liger_kernel`, or None. `pip install --no-deps liger-kernel` is enough."""
    if importlib.util.find_spec("liger_kernel") is None or not torch.cuda.is_available():
        return None
    return importlib.import_module(f"liger_kernel.{module}")
