"""Times whole Qwen3 models in BF16: patched, unpatched, compiled layer by layer, and with Liger."""

import argparse
import copy
import gc
import importlib.util
import inspect
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import cake_jit
from cake_jit.tuning import bench, ledger, timer

# Hidden, intermediate, layers, heads, K's heads, vocabulary, and whether the head is tied.
MODELS = {
    "Qwen3-0.6B": (1024, 3072, 28, 16, 8, 151936, True),
    "Qwen3-8B, 8 layers": (4096, 12288, 8, 32, 8, 151936, False),
    "Qwen3-30B-A3B, 6 layers": (2048, 768, 6, 32, 4, 151936, False),
}
EXPERTS = {"Qwen3-30B-A3B, 6 layers": (128, 8)}  # and how many a token gets
TINY = (32, 64, 2, 2, 1, 64, True)
BOTH = "cake_jit, then compiled"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", action="append", choices=MODELS)
parser.add_argument("--part", action="append", choices=["decode", "training"])
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--tiny", action="store_true", help="a trial of the script, on the CPU")
parser.add_argument("--ledger", type=Path, help="merge the times into this file")
args = parser.parse_args()
if not (args.tiny or torch.cuda.is_available()):
    parser.error("this needs a GPU, or --tiny")
device = torch.empty(1, device="cpu" if args.tiny else "cuda").device
BATCH, LENGTH = (2, 16) if args.tiny else (4, 2048)


def qwen3(name):
    hidden, intermediate, layers, heads, k_heads, vocabulary, tied = (
        TINY if args.tiny else MODELS[name]
    )
    configure = transformers.Qwen3Config
    if name in EXPERTS:
        count, top_k = (4, 2) if args.tiny else EXPERTS[name]
        routing = {"num_experts": count, "num_experts_per_tok": top_k, "norm_topk_prob": True}
        configure = partial(
            transformers.Qwen3MoeConfig, moe_intermediate_size=intermediate, **routing
        )
    config = configure(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=k_heads,
        head_dim=128,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def variant(model, compiled=False, **patch):
    """A copy with the same weights, so that all variants have the same memory beside them."""
    model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    if patch:
        cake_jit.patch(model, **patch)
    for layer in model.model.layers if compiled else ():
        layer.compile(backend="aot_eager" if args.tiny else "inductor")
    return model


def take_turns(calls, repeats):
    """Each call's timing and peak memory. The first round warms up."""
    synchronize = torch.get_device_module(device).synchronize
    samples, peaks = {name: [] for name in calls}, dict.fromkeys(calls)
    for _ in range(1 + args.rounds):
        for name, call in calls.items():
            if not args.tiny:
                torch.cuda.reset_peak_memory_stats()
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            synchronize()
            samples[name].append((time.perf_counter() - start) / repeats * 1e6)
            peaks[name] = None if args.tiny else torch.cuda.max_memory_allocated()
    return {name: (timer.summary(samples[name][1:]), peaks[name]) for name in calls}


def report(model, name, workload, results):
    fields = {"operation": model, "workload": workload, "options": {"pass": name}}
    lines = bench.with_speedups(
        bench.timed(
            device, timing, method="median wall time", implementation=who, peak_bytes=peak, **fields
        )
        for who, (timing, peak) in sorted(results.items(), key=lambda each: each[0] == ledger.OURS)
    )
    for line in lines:
        memory = f", {line.peak_bytes / 2**30:.2f} GiB" if line.peak_bytes else ""
        print(f"{model}, {name}, {line.implementation}: {line.microseconds / 1e3:.3f} ms{memory}")
    if args.ledger:
        ledger.merge(args.ledger, lines)


def training(name):
    model = qwen3(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH), device=device)

    def step_of(model):
        def step():
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    torch.compiler.reset()
    models = {
        "eager": model,
        "torch.compile": variant(
            model, compiled=True, mlp=False, norm=False, rope=False, loss=True
        ),
        BOTH: variant(model, compiled=True, loss=True, strict=True),
        ledger.OURS: variant(model, loss=True, strict=True),
    }
    results = take_turns({who: step_of(each) for who, each in models.items()}, repeats=2)
    if importlib.util.find_spec("liger_kernel") and not args.tiny and name not in EXPERTS:
        results |= with_liger(variant(model), step_of)
    report(name, "training", f"{BATCH}x{LENGTH}", results)


def with_liger(model, step_of):
    """It changes the modeling file for every model, so it runs last, and that is then undone."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    file = vars(inspect.getmodule(model))
    before = dict(file)
    apply_liger_kernel_to_qwen3(model=model)
    results = take_turns({"Liger": step_of(model)}, repeats=2)
    file.update(before)
    return results


class FixedCache:
    """A context whose last place each step overwrites, so that every step is the same work."""

    def __init__(self, config):
        shape = (
            config.num_hidden_layers,
            2,
            1,
            config.num_key_value_heads,
            LENGTH,
            config.head_dim,
        )
        self.layers, self.is_used = torch.randn(shape, dtype=torch.bfloat16, device=device), False

    def update(self, key, value, layer, *_, **__):
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        self.is_used = True
        return keys, values


@torch.no_grad()
def decode(name):
    model = qwen3(name).eval()
    cache, token = FixedCache(model.config), torch.zeros(1, 1, dtype=torch.int64, device=device)
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    keywords = {"cache" if is_renamed else "past_key_values": cache, "use_cache": False}
    keywords |= {"position_ids": token + LENGTH - 1, "attention_mask": {"full_attention": None}}

    def step_of(model):
        return lambda: model(token, **keywords).logits.argmax(-1)

    def as_graph(step):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph.replay

    steps = {"eager": step_of(model), ledger.OURS: step_of(variant(model, mlp=True))}
    report(name, "decode", f"1x{LENGTH}", take_turns(steps, repeats=3))
    assert cache.is_used
    if not args.tiny:
        graphs = {who: as_graph(step) for who, step in steps.items()}
        report(name, "decode, CUDA graph", f"1x{LENGTH}", take_turns(graphs, repeats=20))


for part in (decode, training):
    for model_name in args.model or MODELS:
        is_wanted = not args.part or part.__name__ in args.part
        if is_wanted and (part is training or model_name not in EXPERTS):
            gc.collect()  # or the last model would count in this one's peak
            part(model_name)
