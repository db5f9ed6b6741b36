"""How other libraries run a layer of experts. Each takes a benchmark's tensors, in order."""

import functools
import importlib
import importlib.resources
import json
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from cake_jit.formats import ceil_div
from cake_jit.ops.benchmark import compiled, external
from cake_jit.ops.workload import Function


def _grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    by_expert, slots = ids.flatten().sort(stable=True)
    experts = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(by_expert, experts, right=True, out_int32=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    gate, up = torch._grouped_mm(x[slots // ids.shape[1]], gate_up.mT, ends).chunk(2, 1)
    results = torch._grouped_mm(silu(gate) * up, down.mT, ends)[rows.view_as(ids)]
    return (results * weights[..., None]).sum(1).to(x.dtype)


def _sonic(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """It takes the rows of `gate_up` for interleaved, which is its faster layout."""
    import sonicmoe.functional as sonic
    from sonicmoe.enums import ActivationType

    (tokens, top_k), experts, count = ids.shape, len(down), ids.numel()
    counts, offsets = ids.new_empty(experts), ids.new_empty(experts + 1)
    order = [ids.new_empty(count) for _ in range(3)]
    sonic.TC_topk_router_metadata_triton(ids, experts, counts, offsets, *order)
    shared = (top_k, *order, None, False, ActivationType.SWIGLU)
    first, second = gate_up.permute(1, 2, 0), down.permute(1, 2, 0)
    is_inference = not x.requires_grad
    hidden = sonic._UpProjection.apply(x, first, None, offsets, count, *shared, is_inference, False)
    result: Tensor = sonic._DownProjection.apply(
        *hidden, second, None, weights, offsets, tokens, *shared
    )
    return result


def _sglang(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Its Triton kernels, with SwiGLU in the first. The sort is made once, and is not timed."""
    kernels = importlib.import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels")
    (tokens, top_k), (experts, _, width) = ids.shape, down.shape
    tiles = dict(_sglang_tiles(tokens, experts, width))
    tma = tiles.pop("USE_TMA", False)
    order = _in_blocks(ids, experts, tiles["BLOCK_SIZE_M"])

    def gemm(a: Tensor, b: Tensor, out: Tensor, is_down: bool, **more: bool) -> None:
        operands = a, b, None, out, None, None, None, weights, ids, *order
        how = is_down, 1 if is_down else top_k, tiles, kernels.tl.bfloat16, *[False] * 5
        kernels.invoke_fused_moe_kernel(*operands, *how, b_use_tma=tma, filter_expert=False, **more)

    hidden, rows = x.new_empty(len(order[0]), width), x.new_empty(tokens, top_k, x.shape[1])
    gemm(x, gate_up, hidden, False, c_sorted=tma, fuse_swiglu=True)
    gemm(hidden, down, rows, True, a_use_tma=tma)
    kernels.moe_sum_reduce_triton(rows, result := torch.empty_like(x), 1.0)
    return result


@functools.cache
def _sglang_tiles(tokens: int, experts: int, width: int) -> Any:
    """The newest that it ships for this layer on an H100."""
    folder = importlib.resources.files("sglang") / "srt/layers/moe/moe_runner/triton_utils/configs"
    name = f"E={experts},N={width},device_name=NVIDIA_H100_80GB_HBM3.json"
    files = [each / name for each in folder.iterdir() if (each / name).is_file()]
    if not files:
        raise LookupError(f"it ships no {name}")
    by_tokens = json.loads(max(files, key=str).read_text())
    return by_tokens[min(by_tokens, key=lambda each: abs(int(each) - tokens))]


@functools.lru_cache(1)
def _in_blocks(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots by expert in whole blocks, each block's expert, and the padded count."""
    slots, owners = [], []
    for expert in range(experts):
        own = (ids.flatten() == expert).nonzero()[:, 0]
        slots.append(pad(own, (0, -len(own) % block), value=ids.numel()))
        owners += [expert] * ceil_div(len(own), block)
    return torch.cat(slots).int(), ids.new_tensor(owners), ids.new_tensor([len(owners) * block])


_vllm = external("vllm.model_executor.layers.fused_moe.fused_moe:fused_experts")

TRAINING: dict[str, Function] = {"SonicMoE": _sonic, "torch.compile": compiled(_grouped_mm)}
ALL = TRAINING | {
    "SGLang, no sort": _sglang,
    "vLLM": lambda x, first, down, ids, weights: _vllm(x, first, down, weights, ids),
}
