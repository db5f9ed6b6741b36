"""Workloads and candidates of the `gated_act` family. A shape is M x K."""

import torch
from torch import Tensor

from cake_jit import reference
from cake_jit.jit.family import Value
from cake_jit.ops.outputs import NO_BUFFERS, Outputs, shared_empties
from cake_jit.quantized import BLOCK, Quantized
from cake_jit.reference import mxfp8
from cake_jit.tuning.workload import Shape, Workload, every_combination, spell_shape

_DECODE: list[Shape] = [(1, 14336), (16, 14336), (256, 14336)]
_SMALL: list[Shape] = [(128, 128), (4096, 2048)]
_LARGE: list[Shape] = [(4096, 7168), (16384, 7168), (131072, 8192)]


def shapes(form: str, device: torch.device) -> list[Shape]:
    decode = _DECODE if form.endswith("fwd_row") else []
    return decode + _SMALL + (_LARGE if device.type == "cuda" else [])


def tuning_shapes(form: str, device: torch.device) -> list[Shape]:
    between: list[Shape] = [(512, 512), (1024, 1024), (256, 14336), (2048, 7168), (8192, 7168)]
    return list(dict.fromkeys(shapes(form, device) + (between if device.type == "cuda" else [])))


def workload(form: str, shape: Shape, device: torch.device, dtype: str = "bf16") -> Workload:
    if len(shape) != 2 or shape[1] % BLOCK:
        got = spell_shape(shape)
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


def hard_cases(form: str, device: torch.device, dtype: str = "bf16") -> list[Workload]:
    """One for each of a program's kernels. The first holds every gate, alone in its blocks."""
    cases = [workload(form, shape, device) for shape in [(1024, 2048), (144, 2912), (131, 160)]]
    gates = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16)
    squares = torch.diag_embed(gates.view(32, 64, 32))
    cases[0].inputs[0][:, :2048] = squares.transpose(1, 2).reshape(1024, 2048)
    return cases


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return every_combination(tile_rows=[32, 64, 128], tile_cols=[128, 256, 512])
    small = _small_tiles(form) if size < 2**23 else []
    return small + (_large_tiles(form) if size >= 2**19 else [])


def _small_tiles(form: str) -> list[dict[str, Value]]:
    """Latency decides: few instructions a thread, and no barrier that can be spared."""
    if form.endswith("row"):
        shapes = [(2, 128, 4), (4, 128, 4), (2, 256, 4), (4, 256, 4), (8, 256, 4), (8, 256, 8)]
    else:
        shapes = [(32, 32, 8), (32, 64, 8), (64, 32, 8), (32, 128, 8), (64, 64, 8)]
    settings = every_combination(gather_scales=[False, True], evict_first_mib=[0, 32])
    return [
        {
            "tile_rows": rows,
            "tile_cols": cols,
            "rows_per_thread": 1,
            "cols_per_thread": each,
            **more,
        }
        for rows, cols, each in shapes
        for more in settings
    ]


def _large_tiles(form: str) -> list[dict[str, Value]]:
    """Bandwidth decides. The more that a form writes, the less of its input is worth evicting."""
    if form.endswith("row"):
        shapes = [(8, 256, 1), (16, 256, 1), (8, 512, 1), (16, 512, 1), (32, 128, 1)]
        shapes += [(32, 128, 2), (16, 256, 2), (16, 256, 4), (32, 128, 4)]
        settings = every_combination(evict_first_mib=[0, 32, 48, 64, 96])
    else:
        shapes = [(32, 128, 1), (32, 128, 2), (64, 64, 1), (64, 64, 2), (64, 128, 1)]
        shapes += [(64, 128, 2), (64, 128, 4), (64, 256, 2)]
        evicted = [16, 24, 48] if form.endswith("both") else [32, 48, 64]
        settings = every_combination(band_tiles=[2, 4, 8], evict_first_mib=evicted)
    return [
        {"tile_rows": rows, "tile_cols": cols, "rows_per_thread": each, **more}
        for rows, cols, each in shapes
        for more in settings
    ]
