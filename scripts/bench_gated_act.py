"""`gated_act` beside Liger, and the FP8 formats beside torch.compile. Prints Markdown tables."""

from functools import partial

import peers
import torch
import torch.nn.functional as F
from tables import beside, gpu_times, heading, host_times, main, micro, row

import cake_jit
from cake_jit import Activation
from cake_jit.tuning.timer import copy_of

ACTIVATIONS = {
    "silu": {},
    "gelu_tanh": {"activation": Activation("gelu_tanh")},
    "gelu": {"activation": Activation("gelu")},
    "gpt-oss": {"activation": Activation(alpha=1.702, limit=7, up_offset=1), "interleaved": True},
    "DeepSeek-V4": {"activation": Activation(limit=10)},
    "Falcon-H1": {"activation": Activation(gate_scale=0.44)},
}
FORMATS = {
    "fp8_block": {"format": "fp8_block"},
    "fp8_block, both": {"format": "fp8_block", "colwise": True},
    "fp8_row": {"format": "fp8_row"},
}


def normal(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def floor_of(device, *tensors):
    return copy_of(sum(each.nbytes for each in tensors), device)


def host(device, rounds):
    x, gate, up = normal(device, 128, 256), normal(device, 128, 128), normal(device, 128, 128)
    out, liger = torch.empty_like(up), peers.liger("ops.swiglu")
    calls = {
        "`gated_act(x)`": lambda: cake_jit.gated_act(x),
        "`gated_act(gate, up)`": lambda: cake_jit.gated_act(gate, up),
        "`gated_act(gate, up, out=out)`": lambda: cake_jit.gated_act(gate, up, out=out),
        "`F.silu(gate) * up`": lambda: F.silu(gate) * up,
    }
    if liger:
        calls["Liger"] = lambda: liger.LigerSiLUMulFunction.apply(gate, up)
    heading("Host time at 128 x 128, without gradients", "Call", "Microseconds")
    for name, microseconds in host_times(calls, device, 2 * rounds).items():
        row(name, micro(microseconds))


def plain(device, rounds):
    liger = peers.liger("ops.swiglu")
    heading("BF16 `[2048, 4, 2K]`", "Pass, K", "cake_jit", "Of floor", "Liger", "Liger, merged")
    for k in (431, 2048, 4096, 8192, 16384, 32768):
        x, grad = normal(device, 2048, 4, 2 * k).requires_grad_(), normal(device, 2048, 4, k)
        result = cake_jit.gated_act(x)
        forward = {"floor": floor_of(device, x, grad), "cake_jit": partial(cake_jit.gated_act, x)}
        backward = {
            "floor": floor_of(device, x, grad, x),
            "cake_jit": partial(torch.autograd.grad, result, x, grad, retain_graph=True),
        }
        if liger:  # whose backward overwrites its inputs
            merged = x.detach().clone()
            gate, up = (half.flatten(0, 1).contiguous() for half in merged.chunk(2, -1))
            forward["Liger"] = partial(liger.swiglu_forward, gate, up)
            backward["Liger"] = partial(liger.swiglu_backward, gate, up, grad.clone())
            forward["merged"] = partial(liger.swiglu_fused_gate_up_forward, merged)
            backward["merged"] = partial(
                liger.swiglu_fused_gate_up_backward, merged.flatten(0, 1), grad.clone()
            )
        for name, calls in (("forward", forward), ("backward", backward)):
            times = gpu_times(calls, device, rounds)
            share = f"{times['floor'] / times['cake_jit']:.1%}"
            row(
                f"{name}, {k}",
                micro(times["cake_jit"]),
                share,
                beside(times, "Liger"),
                beside(times, "merged"),
            )


def fused(x, grad, keywords):
    if grad is None:
        return partial(cake_jit.gated_act_quantize, x, **keywords)
    return partial(cake_jit.gated_act_quantize_backward, x, grad_output=grad, **keywords)


def fp8(device, rounds):
    heading("Share of the floor", "Format, pass, M x 7168", *ACTIVATIONS)
    for name, scaling in FORMATS.items():
        for backward in (False, True):
            for rows in (4096, 16384):
                inputs = [normal(device, rows, 2 * 7168), *[normal(device, rows, 7168)] * backward]
                x, grad = [*inputs, None][:2]
                calls = {each: fused(x, grad, scaling | by) for each, by in ACTIVATIONS.items()}
                calls["floor"] = floor_of(device, *inputs, *calls["silu"]())
                times = gpu_times(calls, device, rounds)
                shares = (f"{times['floor'] / times[each]:.1%}" for each in ACTIVATIONS)
                row(f"{name}, {'backward' if backward else 'forward'}, {rows}", *shares)


def in_pytorch(x, grad, format, colwise=False, activation=None, interleaved=False):
    """The reference's steps in FP32, without the float64 that makes its FMA exact."""
    by = activation or Activation()

    def activate(wide):
        gate, up = (wide[:, ::2], wide[:, 1::2]) if interleaved else wide.chunk(2, -1)
        gate = gate * by.gate_scale
        if by.limit is not None:
            gate, up = gate.clamp(max=by.limit), up.clamp(-by.limit, by.limit)
        if by.kind == "silu":
            return gate * (gate * by.alpha).sigmoid() * (up + by.up_offset)
        return F.gelu(gate, approximate="tanh" if by.kind == "gelu_tanh" else "none") * up

    def side(matrix):
        blocks = matrix.float().unflatten(1, (-1, 128) if format == "fp8_block" else (1, -1))
        scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
        return (blocks * scales.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn), scales

    values, backward = torch.func.vjp(activate, x.float())
    values = (values if grad is None else backward(grad.float())[0]).bfloat16()
    return side(values), side(values.t().contiguous()) if colwise else None


def with_inductor(x, grad, keywords):
    torch.compiler.reset()
    function = torch.compile(in_pytorch, dynamic=False, fullgraph=True)
    return partial(function, x.clone(), grad, **keywords)


def compiled(device, rounds):
    title = "torch.compile at 4096 x 7168: microseconds, and cake_jit's lead"
    heading(title, "Format, pass", *ACTIVATIONS)
    x = normal(device, 4096, 2 * 7168)
    for name, scaling in FORMATS.items():
        for grad in (None, normal(device, 4096, 7168)):
            cells = []
            for by in ACTIVATIONS.values():
                calls = {
                    "cake_jit": fused(x, grad, scaling | by),
                    "theirs": with_inductor(x, grad, scaling | by),
                }
                cells.append(beside(gpu_times(calls, device, rounds), "theirs"))
            row(f"{name}, {'forward' if grad is None else 'backward'}", *cells)


def padding(device, rounds):
    heading("32 experts of 1024 rows, K = 2048", "Call", "No counts", "All live", "A tenth live")
    x, grad = normal(device, 32, 1024, 4096), normal(device, 32, 1024, 2048)
    counts = [None, *(torch.full((32,), n, dtype=torch.int32, device=device) for n in (1024, 102))]
    for name, call in {
        "`gated_act`": partial(cake_jit.gated_act, x),
        "mxfp8, forward": fused(x, None, {}),
        **{f"{name}, forward": fused(x, None, scaling) for name, scaling in FORMATS.items()},
        "fp8_block, backward": fused(x, grad, FORMATS["fp8_block"]),
    }.items():
        calls = {i: partial(call, counts=each) for i, each in enumerate(counts)}
        dense, full, tenth = gpu_times(calls, device, rounds).values()
        row(name, micro(dense), micro(full), f"{micro(tenth)} ({tenth / full:.0%})")


if __name__ == "__main__":
    main(__doc__, host, plain, fp8, compiled, padding)
