"""Times a Llama's training step under each of `patch`'s settings, and compares FP8's losses."""

import argparse
import csv
import sysconfig
import time
from pathlib import Path

import torch
import transformers

import cake_jit
from cake_jit.tuning import bench, ledger, timer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--part", action="append", choices=["training", "loss", "experts_loss"])
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--tiny", action="store_true", help="a trial of the script, on the CPU")
parser.add_argument("--ledger", type=Path, help="merge the times into this file")
parser.add_argument("--table", type=Path, help="write the experts' losses to this CSV file")
args = parser.parse_args()
on_gpu = torch.cuda.is_available() and not args.tiny
if not (on_gpu or args.tiny or args.part == ["experts_loss"]):
    parser.error("this needs a GPU, or --tiny")
device = torch.empty(1, device="cuda" if on_gpu else "cpu").device
BATCH, LENGTH = (2, 16) if args.tiny else (4, 2048)


def llama(hidden=4096, intermediate=14336, vocabulary=32000, dtype=torch.bfloat16):
    torch.manual_seed(0)
    if args.tiny:
        hidden, intermediate, vocabulary = 128, 128, 256
    heads = max(hidden // 128, 4)
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=1 if args.tiny else 4,
        vocab_size=vocabulary,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def small_moe():
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        hidden_size=128,
        moe_intermediate_size=128,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        num_hidden_layers=2,
        vocab_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    # Autocast does not reach transformers' grouped GEMM, which would stay in FP32.
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return model.to(device)


def repatch(model, options):
    cake_jit.unpatch(model)
    if options is not None:
        report = cake_jit.patch(model, **options)
        # Each layer, its attention, MLP and two norms; the body, embedding and last norm; the loss.
        expected = 5 * model.config.num_hidden_layers + 3 + options.get("loss", False)
        assert len(report.patched) == expected, report


def compare(model, name, shape, patches, call):
    """Times the call unpatched and under each patch, in turns."""
    synchronize, variants = torch.get_device_module(device).synchronize, [None, *patches]
    samples, peaks = [[] for _ in variants], [None] * len(variants)
    for _ in range(1 + args.rounds):  # the first warms up
        for index, options in enumerate(variants):
            repatch(model, options)
            if not args.tiny:
                torch.cuda.reset_peak_memory_stats()
            synchronize()
            start = time.perf_counter()
            call()
            synchronize()
            samples[index].append((time.perf_counter() - start) * 1e6)
            peaks[index] = None if args.tiny else torch.cuda.max_memory_allocated()

    def line(index, options, **fields):
        fields |= {"operation": "Llama", "workload": shape, "options": {"pass": name, **options}}
        timing = timer.summary(samples[index][1:])
        return bench.timed(
            device, timing, method="median wall time", peak_bytes=peaks[index], **fields
        )

    for index, options in enumerate(patches, 1):
        pair = bench.with_speedups([line(0, options, implementation="eager"), line(index, options)])
        print(f"{name} {options}: {pair[1].microseconds:.0f} microseconds, {pair[0].speedup:.2f}x")
        if args.ledger:
            ledger.merge(args.ledger, pair)


def training():
    model = llama().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH), device=device)

    def step():
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    patches = [{}, {"loss": True}, {"recompute": True}, {"precision": "fp8"}]
    compare(model, "training", f"{BATCH}x{LENGTH}", patches, step)


def curves(make, steps, batch, length):
    """Mean losses by tenths: FP32 weights under BF16 autocast, on the bytes of Python's library."""
    steps, batch, length = (10, 2, 32) if args.tiny else (steps, batch, length)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    torch.manual_seed(0)
    batches = text[torch.randint(len(text) - length, (steps, batch, 1)) + torch.arange(length)]
    found = {"Steps": [f"{i * steps // 10 + 1} to {(i + 1) * steps // 10}" for i in range(10)]}
    for name, options in ("BF16", None), ("patched", {}), ("FP8", {"precision": "fp8"}):
        model, losses = make().train(), []
        if options is not None:
            assert not cake_jit.patch(model, strict=True, **options).skipped
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        for step, tokens in enumerate(batches.to(device, torch.int64)):
            optimizer.param_groups[0]["lr"] = 2e-3 * min(10 * (step + 1) / steps, 1 - step / steps)
            with torch.autocast(device.type, torch.bfloat16):
                losses.append(model(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        found[name] = [f"{each:.3f}" for each in torch.stack(losses).view(10, -1).mean(1).tolist()]
        print(f"mean loss by tenths, {name}:", *found[name], flush=True)
    return found


def loss():
    curves(lambda: llama(256, 768, 256, torch.float32), 200, 32, 256)


def experts_loss():
    found = curves(small_moe, 200, 8, 64)
    if args.table:
        with args.table.open("w") as file:
            rows = [found, *zip(*found.values(), strict=True)]
            csv.writer(file, lineterminator="\n").writerows(rows)


for part in (training, loss, experts_loss):
    if not args.part or part.__name__ in args.part:
        part()
