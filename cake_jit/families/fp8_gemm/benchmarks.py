"""The public ops with FP8 weights, and experts that train in FP8."""

from typing import Any

from torch import Tensor

from cake_jit.families.fp8_gemm import peers
from cake_jit.families.fp8_gemm.call import Weight
from cake_jit.families.fp8_gemm.op import fp8_linear
from cake_jit.families.fp8_gemm.problems import normal_weight
from cake_jit.families.gated_act.op import quantize
from cake_jit.families.gated_mlp.op import gated_mlp
from cake_jit.families.moe_experts import workloads as moe
from cake_jit.ops.benchmark import BOTH, FORWARD, Benchmark
from cake_jit.ops.workload import Function


def _linear(normal: Function, tokens: int, width: int, depth: int) -> dict[str, Any]:
    x = quantize(normal(tokens, depth), format="fp8_block")
    return {"x": x, "weight": normal_weight(normal, width, depth)}


def _mlp(normal: Function, tokens: int, hidden: int, width: int) -> dict[str, Any]:
    return {
        "x": normal(tokens, hidden),
        "gate_weight": normal_weight(normal, width, hidden),
        "up_weight": normal_weight(normal, width, hidden),
        "down_weight": normal_weight(normal, hidden, width),
    }


def _experts(normal: Function, *shape: int) -> dict[str, Any]:
    inputs = dict(moe.LAYER.inputs(normal, *shape))
    return inputs | {
        n: normal_weight(normal, *t.shape) for n, t in inputs.items() if n.endswith("weight")
    }


def _unread(gate_up_weight: Weight, down_weight: Weight, ids: Tensor, **_: Tensor) -> int:
    experts = len(down_weight.codes)
    total = sum(each.nbytes for each in (*gate_up_weight, *down_weight))
    return (experts - len(ids.unique())) * total // experts


BENCHMARKS = [
    Benchmark(
        fp8_linear,
        _linear,
        [(8192, 28672, 4096)],  # M x N x K
        peers={
            "DeepGEMM": peers.deep_gemm_linear,
            "cuBLAS": peers.cublas_linear,
            "vLLM": peers.vllm_linear,
        },
        flops=lambda tokens, width, depth: 2 * tokens * width * depth,
    ),
    Benchmark(
        gated_mlp,
        _mlp,
        [(tokens, 4096, 14336) for tokens in (1, 4, 16, 64, 256, 1024, 8192)],
        peers={"DeepGEMM": peers.deep_gemm_mlp},
        flops=lambda tokens, hidden, width: 6 * tokens * hidden * width,
        case="fp8_weights",
    ),
    moe.LAYER._replace(
        inputs=_experts,
        shapes=[(tokens, *moe.QWEN3, 8) for tokens in (1, 16, 256, 8192)],
        passes=[FORWARD],
        peers={"vLLM": peers.vllm_experts},
        unread=_unread,
        case="fp8_weights",
    ),
    moe.LAYER._replace(
        shapes=[(tokens, *moe.QWEN3, 8) for tokens in (8192, 32768)],
        passes=[BOTH],
        options={"precision": "fp8"},
    ),
]
