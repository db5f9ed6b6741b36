"""Launches the kernels of the products, norms and losses at ragged sizes, for compute-sanitizer."""

import itertools

import torch

import cake_jit

torch.set_default_device("cuda")


def normals(*shape):
    return torch.randn(shape).bfloat16().requires_grad_()


def differentiate(result):
    result.backward(torch.ones_like(result))


for tokens in (1, 13, 31, 300, 4099):
    weights = normals(200, 136), normals(200, 136), normals(136, 200)
    differentiate(cake_jit.gated_mlp(normals(tokens, 136), *weights))

for width in (7, 1000, 4224, 20001):
    x, residual, weight = normals(5, width), normals(5, width), normals(width)
    differentiate(cake_jit.rms_norm(x, weight))
    differentiate(sum(cake_jit.add_rms_norm(x, residual, weight)))
    for name in ("mxfp8", "fp8_block", "fp8_row") * (width % 128 == 0):
        cake_jit.rms_norm_quantize(x.detach(), weight.detach(), format=name)

for width, inplace in itertools.product((7, 9001, 50257, 131072), (False, True)):
    target = torch.tensor([0, width - 1, -100])
    differentiate(cake_jit.cross_entropy(normals(3, width).clone(), target, inplace=inplace))

for tokens, depth in itertools.product((1, 3, 9, 40, 70), (37, 4200)):
    cake_jit.reproducible_linear(normals(tokens, depth).detach(), normals(45, depth).detach())

torch.cuda.synchronize()
print("launched")
