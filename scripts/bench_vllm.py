"""Times vLLM's engine with and without the plugin, on Qwen3's layers with random weights.

Each engine has a process of its own. They start together, and are then timed in turns.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from cake_jit.tuning import bench, ledger, timer

QWEN3 = {"head_dim": 128, "num_attention_heads": 32, "vocab_size": 151936, "dtype": "bfloat16"}
QWEN3 |= {"max_position_embeddings": 40960, "rope_theta": 1e6, "tie_word_embeddings": False}
DENSE = QWEN3 | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
DENSE |= {"hidden_size": 4096, "intermediate_size": 12288}
DENSE |= {"num_hidden_layers": 8, "num_key_value_heads": 8}
SPARSE = QWEN3 | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
SPARSE |= {"hidden_size": 2048, "moe_intermediate_size": 768, "norm_topk_prob": True}
SPARSE |= {"num_hidden_layers": 6, "num_key_value_heads": 4}
SPARSE |= {"num_experts": 128, "num_experts_per_tok": 8}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8["modules_to_not_convert"] = ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(6))]
MODELS = {
    "Qwen3-8B FP8, 8 layers": DENSE | {"quantization_config": FP8},
    "Qwen3-30B-A3B BF16, 6 layers": SPARSE,
    "Qwen3-30B-A3B FP8, 6 layers": SPARSE | {"quantization_config": FP8},
}
ENGINES = {"vLLM": "", ledger.OURS: os.environ.get("CAKE_JIT_VLLM") or "1"}
CONTEXT, STEPS = 512, 24  # of decode
WEIGHT_STD, FP8_SCALE = 0.02, 2.0**-12


def redraw(model):
    """vLLM's dummy weights are nearly zero, which would save power and route all tokens alike."""
    torch.manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        if "weight_scale" in name:
            weight.data.fill_(FP8_SCALE)
        elif weight.dim() > 1:
            std = 1 if "embed" in name else WEIGHT_STD
            std /= FP8_SCALE if weight.dtype == torch.float8_e4m3fn else 1
            for part in weight.data.chunk(16):
                part.copy_((torch.randn(part.shape, device=part.device) * std).clamp_(-448, 448))


class Engine:
    def __init__(self, config, longest, cached_tokens):
        import vllm

        heads = config["num_hidden_layers"] * 2 * config["num_key_value_heads"]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            self.llm = vllm.LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                max_model_len=longest,
                gpu_memory_utilization=0.05,
                kv_cache_memory_bytes=cached_tokens * heads * config["head_dim"] * 2,
            )
        self.llm.apply_model(redraw)
        self.engine, self.random = self.llm.llm_engine, random.Random(0)
        self.sampling = lambda n: vllm.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True)

    def add(self, length, new_tokens):
        prompt = {"prompt_token_ids": self.random.choices(range(QWEN3["vocab_size"]), k=length)}
        self.engine.add_request(str(self.random.random()), prompt, self.sampling(new_tokens))

    def finish(self):
        while self.engine.has_unfinished_requests():
            self.engine.step()

    def prefill(self, tokens):
        self.add(tokens, 1)
        wall = wall_time(self.finish)
        self.add(tokens, 1)
        return wall, kernel_times(self.finish)

    def decode(self, batch):
        def steps():
            for _ in range(STEPS):
                self.engine.step()

        for _ in range(batch):
            self.add(CONTEXT, 3 * STEPS + 8)
        steps()  # through the prompts
        wall, kernels = wall_time(steps), kernel_times(steps)
        self.finish()
        return wall / STEPS, Counter({name: each / STEPS for name, each in kernels.items()})


def wall_time(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def kernel_times(call):
    """Microseconds by name. Where kernels overlap, the time counts once, for the earlier one."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    on_gpu = [each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA]
    times, reached = Counter(), 0
    for event in sorted(on_gpu, key=lambda each: each.start_ns()):
        times[event.name()] += max(event.end_ns() - max(event.start_ns(), reached), 0) / 1e3
        reached = max(reached, event.end_ns())
    return times


def serve(pipe, parts, *settings):
    os.environ.update(CAKE_JIT_VLLM=parts, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    engine = Engine(*settings)
    pipe.send("ready")
    while request := pipe.recv():
        pipe.send(getattr(engine, request[0])(request[1]))


def start(*arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, *arguments)).start()
    return ours


def compare(model, pipes, name, size, args):
    """The first round warms up."""
    samples = {who: [] for who in pipes}
    for _ in range(1 + args.rounds):
        for who, pipe in pipes.items():
            pipe.send((name, size))
            samples[who].append(pipe.recv())
    clocks = {"GPU-busy": lambda each: each[1].total(), "wall": lambda each: each[0]}
    for clock, read in clocks.items():
        fields = {"operation": model, "workload": f"{name} {size}", "options": {"pass": clock}}
        fields["method"] = f"median {clock} time of vLLM's engine"
        timings = {who: timer.summary(list(map(read, each[1:]))) for who, each in samples.items()}
        lines = bench.with_speedups(
            bench.timed(torch.device("cuda", 0), timing, implementation=who, **fields)
            for who, timing in timings.items()
        )
        figures = [f"{x.implementation} {x.microseconds / 1e3:.3f} ms" for x in lines]
        speedup = next(line.speedup for line in lines if line.speedup)
        print(f"{model}, {name} {size}, {clock}: {', '.join(figures)}, {speedup:.3f}x", flush=True)
        if args.ledger:
            ledger.merge(args.ledger, lines)
    for who, each in samples.items():
        for kernel, microseconds in each[-1][1].most_common(args.kernels):
            print(f"    {who:8} {microseconds:9.1f} us  {kernel[:110]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--prefill", type=int, nargs="*", default=[8192], metavar="TOKENS")
    parser.add_argument("--decode", type=int, nargs="*", default=[1, 16, 64], metavar="BATCH")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the longest")
    parser.add_argument("--ledger", type=Path, help="merge the times into this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    longest = max([2 * CONTEXT, *args.prefill]) + 16
    cached_tokens = 2 * longest + max(args.decode, default=0) * (CONTEXT + 4 * STEPS)
    engines = {
        model: {
            who: start(parts, MODELS[model], longest, cached_tokens)
            for who, parts in ENGINES.items()
        }
        for model in args.model or MODELS
    }
    every = [pipe for pipes in engines.values() for pipe in pipes.values()]
    try:
        for pipe in every:
            pipe.recv()
        for model, pipes in engines.items():
            for name in "prefill", "decode":
                for size in getattr(args, name):
                    compare(model, pipes, name, size, args)
    finally:
        for child in multiprocessing.active_children():
            child.kill()


if __name__ == "__main__":
    main()
