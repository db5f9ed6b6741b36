"""Workloads of the `gated_act` family. A shape is M x K."""

import torch
from torch import Tensor

from cake_jit import reference
from cake_jit.ops.outputs import NO_BUFFERS, Outputs, shared_empties
from cake_jit.quantized import BLOCK, Quantized
from cake_jit.reference import mxfp8
from cake_jit.tuning.workload import Shape, Workload

_SMALL: list[Shape] = [(128, 128), (4096, 2048)]
_LARGE: list[Shape] = [(4096, 7168), (16384, 7168), (131072, 8192)]
_DECODE: list[Shape] = [(1, 14336), (16, 14336), (256, 14336)]


def shapes(form: str, device: torch.device) -> list[Shape]:
    decode = _DECODE if form.endswith("fwd_row") else []
    return decode + _SMALL + (_LARGE if device.type == "cuda" else [])


def workload(form: str, shape: Shape, device: torch.device) -> Workload:
    if len(shape) != 2 or shape[1] % BLOCK:
        got = "x".join(map(str, shape))
        raise ValueError(f"shape must be MxK with K a multiple of {BLOCK}, got {got}")
    rows, k = shape
    backward, rowwise, colwise = "_bwd_" in form, not form.endswith("col"), not form.endswith("row")
    generator = torch.Generator(device).manual_seed(0)

    def normal(width: int) -> Tensor:
        return torch.randn(rows, width, dtype=torch.bfloat16, device=device, generator=generator)

    inputs = (normal(2 * k), normal(k)) if backward else (normal(2 * k),)

    def expected() -> Quantized:
        values = reference.swiglu_backward(*inputs) if backward else reference.swiglu(*inputs)
        return mxfp8.quantize(values, rowwise=rowwise, colwise=colwise)

    outputs = Outputs(inputs[0].shape, k * len(inputs), rowwise, colwise)
    buffers = outputs.complete(NO_BUFFERS, *shared_empties(inputs[0].device))
    return Workload(rows * k, inputs, buffers, expected)
