"""Run with CAKE_JIT_ROUTES naming the routes.toml beside this file."""

import sys

import torch

import cake_jit


def axpy(alpha, x, y):
    out = torch.empty_like(x)
    cake_jit.load("axpy.f32", x.device, x.numel())(alpha, x, y, out)
    return out


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
    for size in (1000, 3_000_001):
        x, y = torch.randn(2, size, device=device)
        equal = torch.equal(axpy(0.3, x, y), 0.3 * x + y)
        print(f"{size} elements on {device}: {'equal to' if equal else 'NOT'} PyTorch's result")
