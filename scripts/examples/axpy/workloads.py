"""What `cake-jit bench` and `tune` run."""

import torch

import cake_jit


def shapes(form, device):
    return [(1 << 14,), (1 << 24,)]


def workload(form, shape, device, **options):
    x, y = torch.randn(2, *shape, device=device)
    return cake_jit.Workload(
        size=x.numel(),
        inputs=[0.3, x, y],
        outputs=[torch.empty_like(x)],
        reference=lambda: [0.3 * x + y],
    )
