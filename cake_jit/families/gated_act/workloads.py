"""Workloads and candidates of the `gated_act` family. A shape is M x K."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cake_jit.activation import Activation
from cake_jit.families.gated_act import op, peers, reference, ungated
from cake_jit.families.gated_act.dequantize import dequantize
from cake_jit.families.gated_act.plan import Settings
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BACKWARD, FORWARD, Benchmark
from cake_jit.ops.op import Op
from cake_jit.ops.shapes import INTERMEDIATE, Draw
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    normals,
)
from cake_jit.routing.table import current_table

_DECODE: list[Shape] = [(1, 14336), (16, 14336), (256, 14336)]
_SMALL: list[Shape] = [(128, 128), (4096, 2048)]
_LARGE: list[Shape] = [(4096, 7168), (16384, 7168), (131072, 8192)]

_SCALES = {"fp8_tensor": 0.03, "nvfp4": 100.0}
# By the reference's function: its op, and its stage of family.toml.
_OPS = {
    "gated_act": (op.ACTIVATE, "fwd"),
    "gated_act_backward": (op.BACKWARD, "bwd"),
    "gated_act_recompute": (op.RECOMPUTE, "recompute"),
    "quantize": (op.QUANTIZE, "quantize"),
    "gated_act_quantize": (op.ACTIVATE_QUANTIZE, "fwd"),
    "gated_act_quantize_backward": (op.BACKWARD_QUANTIZE, "bwd"),
    "act": (ungated.ACT, "fwd"),
    "act_backward": (ungated.BACKWARD, "bwd"),
    "act_quantize": (ungated.ACT_QUANTIZE, "fwd"),
    "act_quantize_backward": (ungated.BACKWARD_QUANTIZE, "bwd"),
}


def shapes(form: str, device: torch.device) -> list[Shape]:
    decode = _DECODE if form.endswith(("fwd_row", "fwd")) else []
    return decode + _SMALL + (_LARGE if device.type == "cuda" else [])


def tuning_shapes(form: str, device: torch.device) -> list[Shape]:
    """On a GPU, larger ones are drawn."""
    between: list[Shape] = [(512, 512), (1024, 1024), (256, 14336), (2048, 7168)]
    small = [each for each in shapes(form, device) if each not in _LARGE]
    return list(dict.fromkeys(small + (between if device.type == "cuda" else [])))


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    """Every width is a multiple of 32."""
    return draw.by_elements([k for k in INTERMEDIATE if k % 128 == 0 or "block" not in form])


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    """With `skip_padding`, every row is live, so that every byte is written."""
    function, x, keywords = arguments(form, expect_sizes(shape, "M x K"), device, **options)

    def expected() -> list[Tensor]:
        if function == "gated_act_recompute":
            gating = {name: keywords[name] for name in ("activation", "match_eager")}
            return [reference.gated_act_backward(x, **keywords), reference.gated_act(x, **gating)]
        summed = {}
        if function.endswith("backward") and "row_weights" in keywords:
            summed["row_weights_grad"] = torch.empty_like(keywords["row_weights"])
        result = getattr(reference, function)(x, **keywords, **summed)
        return [*(result if "quantize" in function else [result]), *summed.values()]

    is_plain = not current_table().family_of(form).options.changed(options)
    rivals = peers.of_form(form, shape) if is_plain else {}
    return Workload.of(*planned(function, x, keywords), expected, peers=rivals)


def planned(function: str, x: Tensor, keywords: dict[str, Any]) -> tuple[Op, tuple[Any, ...]]:
    """The op that a call of the reference's function stands for, and its arguments."""
    found, stage = _OPS[function]
    settings = {name: value for name, value in keywords.items() if name in Settings._fields}
    settings["sums_rows"] = stage == "bwd" and "row_weights" in keywords
    return found, (x, *map(keywords.get, found.plan.signature.names[1:-1]), Settings(**settings))


def arguments(
    form: str, shape: Shape, device: torch.device, **options: Value
) -> tuple[str, Tensor, dict[str, Any]]:
    """The function that runs a form with these options, and unit normals and keywords for it."""
    family = current_table().family_of(form)
    given: dict[str, Any] = {**family.forms[form], **family.options.complete(options)}
    normal, (rows, k) = normals(device, dtype_named(given["dtype"])), shape
    has_up = given["gated"] and given["stage"] != "quantize"
    x, keywords = normal(rows, 2 * k if has_up else k), dict[str, Any]()
    if given["stage"] != "quantize":
        adjustments = {"gate_scale": 0.75} | ({"limit": 3, "up_offset": 1} if has_up else {})
        by = Activation(given["activation"], **adjustments if given["adjusted"] else {})
        keywords |= {"activation": by, "match_eager": given["match_eager"]}
    if has_up:
        keywords["interleaved"] = given["interleaved"]
    if given["stage"] in ("bwd", "recompute"):
        keywords["grad_output"] = normal(rows, k)
    if given["weighted"]:
        keywords["row_weights"] = normal(rows, dtype=torch.float32)
    if given["skip_padding"]:
        keywords["expert_ends"] = torch.tensor([rows // 2, rows], dtype=torch.int32, device=device)
    if given["format"] in _SCALES:
        keywords["scale"] = torch.tensor(_SCALES[given["format"]], device=device)
    if given["colwise"] and "fp4" in form:
        keywords["pad_to"] = 32
    if quantizes := given["format"] != "none":
        keywords |= {name: given[name] for name in ("format", "rowwise", "colwise")}
    return function_of(given["stage"], quantizes, given["gated"]), x, keywords


def function_of(stage: str, quantizes: bool, gated: bool = True) -> str:
    names = (name for name, (_, its_stage) in _OPS.items() if its_stage == stage)
    name = next(each for each in names if ("quantize" in each) == quantizes)
    return name if gated else name.removeprefix("gated_")


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """One for each of a program's kernels. The first holds every BF16 gate, alone in its 32-blocks.

    Where there is no format it leaves out the largest, since a NaN has no one pattern.
    """
    ragged = [(144, 2944), (131, 128)] if "block" in form else [(144, 2912), (131, 160)]
    cases = [workload(form, shape, device, **options) for shape in [(1024, 2048), *ragged]]
    gates = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16)
    if "fp" not in form or options.get("weighted"):
        gates = gates.where(gates.abs() < 1000, 1)
    squares = torch.diag_embed(gates.view(32, 64, 32))
    cases[0].inputs[0][:, :2048] = squares.transpose(1, 2).reshape(1024, 2048)
    return cases


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return every_combination(tile_rows=[32, 64, 128], tile_cols=[256, 512, 2048])
    if "fp8_row" in form:
        threads, evicted = [256, 512, 1024], [0, 32, 64] if size >= 2**19 else [0]
        return every_combination(
            row_threads=threads, chunks_per_thread=[1, 2, 4], evict_first_mib=evicted
        )
    if "2d" in form or ("block" in form and not form.endswith("row")):
        return _square_tiles(form, size)
    small = _small_tiles(form) if size < 2**23 else []
    return small + (_large_tiles(form) if size >= 2**19 else [])


def _square_tiles(form: str, size: int) -> list[dict[str, Value]]:
    """With no rowwise block to hold, half of a square will do."""
    shapes = [(128, 1, 2), (128, 2, 1), (128, 1, 4), (128, 2, 2), (128, 2, 4), (128, 4, 2)]
    if form.endswith("col") and "2d" not in form:
        shapes += [(64, 2, 1), (64, 4, 1)]
    large = size >= 2**19
    settings = every_combination(
        band_tiles=[1, 8] if large else [1], evict_first_mib=[24, 48] if large else [0]
    )
    return [
        {"tile_rows": 128, "tile_cols": cols, "rows_per_thread": each, "batches": batches, **more}
        for cols, each, batches in shapes
        for more in settings
    ]


def _small_tiles(form: str) -> list[dict[str, Value]]:
    """Latency decides: few instructions a thread, and no barrier that can be spared."""
    if form.endswith(("col", "both")):
        shapes = [(32, 32, 8), (32, 64, 8), (64, 32, 8), (32, 128, 8), (64, 64, 8)]
    else:
        shapes = [(2, 128, 4), (4, 128, 4), (2, 256, 4), (4, 256, 4), (8, 256, 4), (8, 256, 8)]
    gathering = [False, True] if "mxfp8" in form or "fp4" in form or "block" in form else [True]
    settings = every_combination(gather_scales=gathering, evict_first_mib=[0, 32])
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
    names = "tile_rows", "tile_cols", "rows_per_thread", "batches"
    shapes: list[tuple[int, ...]]
    if form.endswith(("col", "both")):
        shapes = [(32, 128, 1), (64, 64, 1), (64, 128, 1), (64, 128, 2), (64, 128, 4)]
        shapes += [(128, 64, 2), (128, 64, 4), (128, 128, 4), (128, 128, 2, 2)]
        evicted = [16, 24] if form.endswith("both") else [32, 48]
        settings = every_combination(band_tiles=[2, 4, 8, 16], evict_first_mib=evicted)
    else:
        shapes = [(8, 256, 1), (16, 256, 1), (8, 512, 1), (16, 512, 1), (32, 128, 1)]
        shapes += [(32, 128, 2), (16, 256, 2), (8, 512, 2), (16, 256, 4), (32, 128, 4)]
        settings = every_combination(evict_first_mib=[0, 32, 48, 64, 96])
    return [dict(zip(names, shape, strict=False), **more) for shape in shapes for more in settings]


def _gated(normal: Function, m: int, k: int, name: str = "x") -> dict[str, Tensor]:
    return {name: normal(m, 2 * k)}


def _plain(normal: Function, m: int, k: int) -> dict[str, Tensor]:
    return {"x": normal(m, k)}


def _plain_with_grad(normal: Function, m: int, k: int) -> dict[str, Tensor]:
    return {"x": normal(m, k), "grad_output": normal(m, k)}


def _with_grad(normal: Function, m: int, k: int, name: str = "x") -> dict[str, Tensor]:
    return {name: normal(m, 2 * k), "grad_output": normal(m, k)}


def _quantized(normal: Function, m: int, k: int) -> dict[str, Tensor]:
    values, _, scales, _ = op.quantize(normal(m, k))
    return {"values": values, "scales": scales}


def _experts(normal: Function, experts: int, rows: int, live: int, k: int) -> dict[str, Tensor]:
    x = normal(experts, rows, 2 * k)
    return {"x": x, "counts": x.new_full([experts], live, dtype=torch.int32)}


_ONE = _LARGE[:1]
_WIDTHS = [(8192, k) for k in (431, 2048, 4096, 8192, 16384, 32768)]
_FP8: list[dict[str, Any]] = [{"format": "fp8_block"}, {"format": "fp8_row"}]
_FP8 += [{"format": "fp8_block", "colwise": True}]
BENCHMARKS = [
    Benchmark(op.gated_act, _gated, _WIDTHS, [FORWARD, BACKWARD], peers={"Liger": peers.liger}),
    Benchmark(op.gated_act, _experts, [(32, 1024, 1024, 2048), (32, 1024, 102, 2048)]),
    Benchmark(op.quantize, _plain, _ONE),
    Benchmark(dequantize, _quantized, _ONE),
    Benchmark(op.silu_and_mul_mxfp8_quantize, partial(_gated, name="gated_input"), _ONE),
    Benchmark(
        op.silu_and_mul_mxfp8_quantize_backward, partial(_with_grad, name="gated_input"), _ONE
    ),
]
for _op, _inputs in (op.gated_act_quantize, _gated), (op.gated_act_quantize_backward, _with_grad):
    BENCHMARKS += [Benchmark(_op, _inputs, _ONE, options=o, peers=peers.fp8(**o)) for o in _FP8]
for _kind in "relu2", "gelu_tanh", "gelu", "silu":
    BENCHMARKS.append(
        Benchmark(
            ungated.act,
            _plain,
            [(8192, 4096), (8192, 16384)],
            [FORWARD, BACKWARD],
            {"activation": _kind},
            peers.ungated(_kind),
        )
    )
_RELU2 = {"activation": "relu2"}
BENCHMARKS += [
    Benchmark(ungated.act_quantize, _plain, _ONE, options=_RELU2),
    Benchmark(ungated.act_quantize_backward, _plain_with_grad, _ONE, options=_RELU2),
]
