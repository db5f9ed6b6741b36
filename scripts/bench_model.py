"""A Llama's training and decode steps, patched and not, and FP8's loss curve. Prints Markdown."""

import inspect
import statistics
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tables import heading, micro, new_parser, row, run

import cake_jit
from cake_jit.tuning import bench


class Size(NamedTuple):
    hidden: int
    intermediate: int
    layers: int
    vocabulary: int
    batch: int
    length: int


class Sizes(NamedTuple):
    timed: Size
    trained: Size
    steps: int


FULL = Sizes(Size(4096, 14336, 4, 32000, 4, 2048), Size(256, 768, 4, 256, 32, 256), steps=200)
TINY = Sizes(Size(128, 256, 1, 256, 2, 16), Size(128, 128, 1, 256, 2, 32), steps=10)
PATCHES = {
    "Unpatched": None,
    "Patched": {},
    "Patched, `loss=True`": {"loss": True},
    "Patched, `recompute=True`": {"recompute": True},
    'Patched, `precision="fp8"`': {"precision": "fp8"},
}


def llama(size, device, dtype):
    torch.manual_seed(0)
    heads = max(size.hidden // 128, 4)
    config = transformers.LlamaConfig(
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        vocab_size=size.vocabulary,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def repatch(model, settings):
    cake_jit.unpatch(model)
    if settings is not None:
        report = cake_jit.patch(model, **settings)
        # Each layer's MLP and two norms, the last norm, and the loss.
        expected = 3 * model.config.num_hidden_layers + 1 + settings.get("loss", False)
        assert len(report.patched) == expected, report


def seconds(call, device, repeats=1):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def training(device, rounds, sizes):
    size, on_gpu = sizes.timed, device.type == "cuda"
    model = llama(size, device, torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(size.vocabulary, (size.batch, size.length), device=device)

    def step():
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    samples, peaks = {name: [] for name in PATCHES}, {}
    for _ in range(1 + rounds):  # in turns, so that all run at the same clocks
        for name, settings in PATCHES.items():
            repatch(model, settings)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            samples[name].append(seconds(step, device))
            peaks[name] = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if on_gpu else ""

    title = f"A BF16 training step of {size.layers} layers on {size.batch} x {size.length} tokens"
    heading(title, "Model", "Milliseconds", "Speed", "Peak GiB")
    times = {name: statistics.median(each[1:]) for name, each in samples.items()}
    for name, each in times.items():
        row(name, f"{each * 1e3:.1f}", f"{times['Unpatched'] / each:.2f}x", peaks[name])


class FixedCache:
    """A context whose last place each step overwrites, so that every step is the same work."""

    def __init__(self, config, length, device):
        shape = (
            config.num_hidden_layers,
            2,
            1,
            config.num_key_value_heads,
            length,
            config.head_dim,
        )
        self.layers = torch.randn(shape, dtype=torch.bfloat16, device=device)
        self.is_used = False

    def update(self, key, value, layer, *_, **__):
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        self.is_used = True
        return keys, values


def as_graph(call, device):
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


@torch.no_grad()
def decode(device, rounds, sizes):
    size = sizes.timed
    model = llama(size, device, torch.bfloat16).eval()
    body, cache = model.model, FixedCache(model.config, size.length, device)
    token = torch.zeros(1, 1, dtype=torch.int64, device=device)
    rotation = body.rotary_emb(body.embed_tokens(token), token + size.length - 1)
    is_renamed = "cache" in inspect.signature(body.layers[0].forward).parameters
    keyword = "cache" if is_renamed else "past_key_values"

    def step():
        """The model's forward, less the mask, which one token does not need."""
        x = body.embed_tokens(token)
        for layer in body.layers:
            x = layer(x, position_embeddings=rotation, **{keyword: cache})
        return model.lm_head(body.norm(x)).argmax(-1)

    samples, graphs = {"Unpatched": [], "Patched": []}, {}
    for _ in range(rounds):
        for name in samples:
            repatch(model, PATCHES[name])
            seconds(step, device, 3)
            if name not in graphs:
                graphs[name] = as_graph(step, device)
            samples[name].append([seconds(call, device, 20) for call in (graphs[name], step)])

    assert cache.is_used
    title = f"Microseconds to decode a token with {size.layers} layers, after {size.length}"
    heading(title, "Model", "As a CUDA graph", "Called from Python")
    times = {name: [*map(statistics.median, zip(*s, strict=True))] for name, s in samples.items()}
    for name, each in times.items():
        pairs = zip(each, times["Unpatched"], strict=True)
        row(name, *(f"{micro(ours * 1e6)} ({theirs / ours:.2f}x)" for ours, theirs in pairs))


def curve(settings, batches, size):
    """FP32 weights under BF16 autocast, from the same start on the same batches."""
    model, steps = llama(size, batches.device, torch.float32).train(), len(batches)
    repatch(model, settings)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = []
    for step, tokens in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(10 * (step + 1) / steps, 1 - step / steps)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).view(10, -1).mean(1).tolist()


def fp8_loss(device, rounds, sizes):
    size, files = sizes.trained, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    shape, generator = (sizes.steps, size.batch, 1), torch.Generator().manual_seed(0)
    starts = torch.randint(len(text) - size.length, shape, generator=generator)
    batches = text[starts + torch.arange(size.length)].to(device, torch.int64)

    runs = {"BF16": None, "BF16, patched": {}, "FP8": {"precision": "fp8"}}
    curves = [curve(settings, batches, size) for settings in runs.values()]
    heading("Mean loss on the bytes of Python's standard library", "Steps", *runs)
    span = sizes.steps // 10
    for index, losses in enumerate(zip(*curves, strict=True)):
        row(f"{index * span + 1} to {(index + 1) * span}", *(f"{each:.4f}" for each in losses))


def main(*parts):
    parser = new_parser(__doc__, parts, rounds=5)
    parser.add_argument("--tiny", action="store_true", help="a trial of the script, on the CPU")
    args = parser.parse_args()
    if args.tiny and args.save:
        parser.error("the figures of --tiny are not for the docs")
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this needs a GPU, or --tiny")
    device = torch.empty(1, device="cpu" if args.tiny else "cuda").device
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    source = f"{bench.hardware(device)}, {versions}: wall time"
    run(parts, args, source, device, args.rounds, TINY if args.tiny else FULL)


if __name__ == "__main__":
    main(training, decode, fp8_loss)
