"""`reproducible_linear` beside upcasting for cuBLAS in FP32. Prints a Markdown table."""

from functools import partial

import torch
from tables import gpu_times, heading, main, micro, row

import cake_jit
from cake_jit.tuning.timer import copy_of

WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336)]
TOKENS = [1, 2, 4, 16, 32, 64, 512, 4096]


def baseline(x, weight):
    return x.float() @ weight.float().t()


def speed(device, rounds):
    assert not torch.backends.cuda.matmul.allow_tf32
    title = "Microseconds (times the baseline's speed; share of the weights' floor)"
    heading(title, "M", *(f"{n} x {k}" for n, k in WEIGHTS), "Error over the baseline's")
    weights = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in WEIGHTS]
    for tokens in TOKENS:
        cells, ratios = [], []
        for weight in weights:
            x = torch.randn(tokens, weight.shape[1], dtype=torch.bfloat16, device=device)
            calls = {
                "ours": partial(cake_jit.reproducible_linear, x, weight),
                "theirs": partial(baseline, x, weight),
            }
            exact = x.double() @ weight.double().t()
            ratios.append((calls["ours"]() - exact).norm() / (calls["theirs"]() - exact).norm())
            times = gpu_times(calls | {"floor": copy_of(weight.nbytes, device)}, device, rounds)
            share = f"; {times['floor'] / times['ours']:.0%}" if tokens <= 4 else ""
            cells.append(f"{micro(times['ours'])} ({times['theirs'] / times['ours']:.2f}x{share})")
        row(tokens, *cells, f"at most {max(ratios):.2f}")


if __name__ == "__main__":
    main(__doc__, speed)
