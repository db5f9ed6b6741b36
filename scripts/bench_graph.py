"""Times a CUDA graph that alternates the quantizing norm and activation, as decoding does."""

import argparse
from pathlib import Path

import torch

import cake_jit
from cake_jit.tuning import bench, ledger, timer

HIDDEN, INTERMEDIATE, LAYERS, REPLAYS = 4096, 14336, 32, 101

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64])
parser.add_argument("--ledger", type=Path, help="merge the times into this file")
args = parser.parse_args()
if not torch.cuda.is_available():
    parser.exit(1, "no GPU\n")
device = torch.device("cuda", torch.cuda.current_device())


def layer_of(tokens):
    sizes = [(tokens, HIDDEN), (tokens, HIDDEN), (HIDDEN,), (tokens, 2 * INTERMEDIATE)]
    x, residual, weight, gated = (torch.randn(size, device=device).bfloat16() for size in sizes)

    def layer():
        cake_jit.add_rms_norm_quantize(x, residual, weight)
        cake_jit.gated_act_quantize(gated)

    return layer


def microseconds_a_layer(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # so that the GPU is busy while the host enqueues the rest
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / LAYERS


for tokens in args.tokens:
    layer, graph = layer_of(tokens), torch.cuda.CUDAGraph()
    layer()
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            layer()
    timing = timer.summary([microseconds_a_layer(graph) for _ in range(REPLAYS)])
    print(f"{tokens} tokens: {timing.microseconds:.2f} microseconds a pair")
    if args.ledger:
        fields = {"operation": "graph", "workload": str(tokens), "method": "median of CUDA events"}
        ledger.merge(args.ledger, [bench.timed(device, timing, **fields)])
