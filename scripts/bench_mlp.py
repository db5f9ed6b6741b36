"""`gated_mlp` beside eager PyTorch, torch.compile and Liger, in BF16. Prints Markdown tables."""

from functools import partial

import peers
import torch
import torch.nn.functional as F
from tables import gpu_times, heading, main, micro, row

import cake_jit
from cake_jit.tuning.timer import copy_of

WIDTHS = [(4096, 14336), (896, 4864)]
TOKENS = [1, 16, 128, 1024, 8192]
PEERS = ["Eager", "torch.compile", "cuBLAS + Liger", "`LigerMLP`"]


def eager(x, gate_weight, up_weight, down_weight):
    return F.linear(F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight), down_weight)


def with_liger(x, gate_weight, up_weight, down_weight):
    activate = peers.liger("ops.swiglu").LigerSiLUMulFunction.apply
    return F.linear(activate(F.linear(x, gate_weight), F.linear(x, up_weight)), down_weight)


def contenders():
    functions = {"cake_jit": cake_jit.gated_mlp, PEERS[0]: eager}
    functions[PEERS[1]] = torch.compile(eager, dynamic=True)
    if liger := peers.liger("ops.mlp"):
        functions |= {PEERS[2]: with_liger, PEERS[3]: liger.LigerMLPFunction.apply}
    return functions


def tensors_of(device, tokens, hidden, width):
    def normal(*shape, spread=1):
        values = torch.randn(shape, dtype=torch.bfloat16, device=device) * spread
        return values.requires_grad_()

    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return [
        normal(1, tokens, hidden),
        *(normal(*shape, spread=shape[1] ** -0.5) for shape in shapes),
    ]


def infer(function, tensors):
    with torch.no_grad():
        return function(*tensors)


def train(function, tensors):
    return torch.autograd.grad(function(*tensors), tensors, tensors[0].detach())


def speed(device, rounds):
    functions = contenders()
    for hidden, width in WIDTHS:
        title = f"Hidden {hidden}, intermediate {width}"
        heading(
            title, "Pass, tokens", "cake_jit", *PEERS, "Against the best", "Of the weights' floor"
        )
        for name, step in (("forward", infer), ("with backward", train)):
            for tokens in TOKENS:
                tensors = tensors_of(device, tokens, hidden, width)
                calls = {
                    each: partial(step, function, tensors) for each, function in functions.items()
                }
                if decoding := step is infer and tokens <= 16:
                    calls["floor"] = copy_of(sum(weight.nbytes for weight in tensors[1:]), device)
                times = gpu_times(calls, device, rounds)
                ours, best = times["cake_jit"], min(times[each] for each in PEERS if each in times)
                cells = [
                    micro(times[each]) if each in times else "" for each in ("cake_jit", *PEERS)
                ]
                row(
                    f"{name}, {tokens}",
                    *cells,
                    f"{best / ours:.2f}x",
                    f"{times['floor'] / ours:.0%}" if decoding else "",
                )


def modes(device, rounds):
    functions = {PEERS[0]: eager} | ({PEERS[2]: with_liger} if peers.liger("ops.swiglu") else {})
    functions["cake_jit"] = cake_jit.gated_mlp
    functions["`recompute=True`"] = partial(cake_jit.gated_mlp, recompute=True)
    functions['`precision="fp8"`'] = partial(cake_jit.gated_mlp, precision="fp8")
    for hidden, width in WIDTHS:
        tensors = tensors_of(device, 8192, hidden, width)
        times = gpu_times(
            {name: partial(train, f, tensors) for name, f in functions.items()}, device, rounds
        )
        title = f"Hidden {hidden}, intermediate {width}, 8192 tokens"
        heading(title, "Way", "With backward", "Against eager", "MiB held after forward")
        for name, function in functions.items():
            before = torch.cuda.memory_allocated()
            out = function(*tensors)
            held = (torch.cuda.memory_allocated() - before) / 2**20
            del out
            row(name, micro(times[name]), f"{times[PEERS[0]] / times[name]:.2f}x", f"{held:.0f}")


if __name__ == "__main__":
    main(__doc__, speed, modes)
