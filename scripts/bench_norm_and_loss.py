"""RMSNorm and cross-entropy beside Liger and torch.compile, in BF16. Prints Markdown tables."""

import tempfile
from functools import partial

import peers
import torch
import torch.nn.functional as F
from tables import beside, gpu_times, heading, main, micro, row

import cake_jit
from cake_jit.tuning.timer import copy_of

WIDTHS = [4096, 8192, 16384]
CLASSES = [4096, 8192, 16384, 32768, 65536, 131072]


def normal(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)


def share(times, name="cake_jit"):
    return f"{times['floor'] / times[name]:.1%}"


def infer(function, *arguments, **keywords):
    with torch.no_grad():
        return function(*arguments, **keywords)


def norm(device, rounds):
    def plain(x, weight):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)

    functions = {"cake_jit": cake_jit.rms_norm, "compiled": torch.compile(plain, dynamic=False)}
    if liger := peers.liger("families.rms_norm.op"):
        functions["Liger"] = lambda x, weight: liger.LigerRMSNormFunction.apply(x, weight, 1e-6)
    torch._functorch.config.donated_buffer = False  # so that backward can be repeated
    heading(
        "RMSNorm of `[4096, 1, H]`", "Pass, H", "cake_jit", "Of floor", "Liger", "torch.compile"
    )
    for width in WIDTHS:
        forward, backward = {}, {}
        for name, function in functions.items():
            x, weight, grad = (
                normal(device, 4096, 1, width),
                normal(device, width),
                normal(device, 4096, 1, width),
            )
            forward[name] = partial(function, x, weight)
            backward[name] = partial(
                torch.autograd.grad,
                function(x, weight),
                [x, weight],
                grad.detach(),
                retain_graph=True,
            )
        for name, calls, passes in (("forward", forward, 2), ("backward", backward, 3)):
            times = gpu_times(calls | {"floor": copy_of(passes * x.nbytes, device)}, device, rounds)
            row(
                f"{name}, {width}",
                micro(times["cake_jit"]),
                share(times),
                beside(times, "Liger"),
                beside(times, "compiled"),
            )


def fused_norm(device, rounds):
    heading("Share of the floor at `[4096, 1, H]`", "Call", *map(str, WIDTHS))
    calls = {"`add_rms_norm`": (cake_jit.add_rms_norm, 2, {})}
    for name, count in (("rms_norm_quantize", 1), ("add_rms_norm_quantize", 2)):
        for format in ("mxfp8", "fp8_block", "fp8_row"):
            calls[f"`{name}`, {format}"] = (getattr(cake_jit, name), count, {"format": format})
    for name, (function, count, keywords) in calls.items():
        shares = []
        for width in WIDTHS:
            inputs = [
                *(normal(device, 4096, 1, width) for _ in range(count)),
                normal(device, width),
            ]
            call = partial(infer, function, *inputs, **keywords)
            moved = sum(each.nbytes for each in torch.utils._pytree.tree_leaves([inputs, call()]))
            shares.append(
                share(
                    gpu_times({"cake_jit": call, "floor": copy_of(moved, device)}, device, rounds)
                )
            )
        row(name, *shares)


def step(function, leaves, target, **keywords):
    return torch.autograd.grad(function(*leaves, target, **keywords), leaves)


def loss(device, rounds):
    def plain(logits, target):
        return F.cross_entropy(logits.float().flatten(0, 1), target.flatten())

    functions = {
        "cake_jit": partial(cake_jit.cross_entropy, inplace=True),
        "compiled": torch.compile(plain, dynamic=True),
    }
    if liger := peers.liger("transformers.functional"):
        functions["Liger"] = lambda x, t: liger.liger_cross_entropy(
            x.flatten(0, 1), t.flatten(), in_place=True
        )
    title = "Cross-entropy of `[2048, 4, V]` with backward, in place"
    heading(title, "V", "cake_jit", "Of floor", "Liger", "torch.compile")
    for classes in CLASSES:
        target = torch.randint(classes, (2048, 4), device=device)
        calls = {
            name: partial(step, f, [normal(device, 2048, 4, classes)], target)
            for name, f in functions.items()
        }
        times = gpu_times(
            calls | {"floor": copy_of(2 * 2 * 8192 * classes, device)}, device, rounds
        )
        row(
            classes,
            micro(times["cake_jit"]),
            share(times),
            beside(times, "Liger"),
            beside(times, "compiled"),
        )


def other_losses(device, rounds):
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        cases = {
            "Not in place": cake_jit.cross_entropy,
            "Smoothing and z-loss": partial(
                cake_jit.cross_entropy, label_smoothing=0.1, z_loss=1e-4
            ),
            "Soft cap": partial(cake_jit.cross_entropy, softcap=30.0),
            "`group=`": partial(cake_jit.cross_entropy, group=torch.distributed.group.WORLD),
            "In place, upstream 0.5": lambda *given: (
                cake_jit.cross_entropy(*given, inplace=True) / 2
            ),
        }
        heading("Share of the floor for two reads and one write", "V", *cases)
        for classes in CLASSES:
            logits, target = (
                normal(device, 2048, 4, classes),
                torch.randint(classes, (2048, 4), device=device),
            )
            inputs = [logits] * (len(cases) - 1) + [normal(device, *logits.shape)]
            calls = {
                name: partial(step, f, [x], target)
                for (name, f), x in zip(cases.items(), inputs, strict=True)
            }
            times = gpu_times(calls | {"floor": copy_of(3 * logits.nbytes, device)}, device, rounds)
            row(classes, *(share(times, name) for name in cases))
        torch.distributed.destroy_process_group()


def linear_loss(device, rounds):
    functions = {
        "cake_jit": cake_jit.linear_cross_entropy,
        "Eager": lambda h, w, t: F.cross_entropy(F.linear(h, w), t),
    }
    if liger := peers.liger("transformers.functional"):
        functions["Liger"] = liger.liger_fused_linear_cross_entropy
    leaves = [
        normal(device, 8192, 4096),
        (normal(device, 128256, 4096).detach() / 64).requires_grad_(),
    ]
    target = torch.randint(128256, (8192,), device=device)
    calls = {name: partial(step, function, leaves, target) for name, function in functions.items()}
    times = gpu_times(calls, device, max(rounds // 3, 3))
    title = "Linear + cross-entropy with backward: 8192 tokens, hidden 4096, V = 128256"
    heading(title, "Way", "Milliseconds", "GB above the inputs")
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        row(
            name,
            f"{times[name] / 1000:.1f}",
            f"{(torch.cuda.max_memory_allocated() - before) / 1e9:.1f}",
        )


if __name__ == "__main__":
    main(__doc__, norm, fused_norm, loss, other_losses, linear_loss)
