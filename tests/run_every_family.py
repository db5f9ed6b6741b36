"""Launches the kernels of the products, norms and losses at ragged sizes, for compute-sanitizer."""

import itertools

import torch

import cake_jit
from cake_jit.families.gated_gemm import workloads as gated_gemm
from cake_jit.families.gated_mlp import workloads as gated_mlp

DEVICE = torch.device("cuda", 0)


def normals(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16().requires_grad_()


def differentiate(result):
    result.backward(torch.ones_like(result))


# Through the bindings, so that no product of cuBLAS runs under the sanitizer.
for form, family, all_tokens in [
    ("gated_mlp.gate_up", gated_mlp, (1, 2, 13, 31)),
    ("gated_mlp.down", gated_mlp, (1, 2, 7, 13)),
    ("gated_gemm.fwd", gated_gemm, (70, 300, 2051)),
    ("gated_gemm.bwd", gated_gemm, (2051,)),
]:
    for tokens in all_tokens if torch.cuda.get_device_capability() == (9, 0) else ():
        workload = family.workload(form, (tokens, 520, 200), DEVICE)
        cake_jit.load(form, DEVICE, tokens)(*workload.arguments)
        torch.cuda.synchronize()

for width in (7, 1000, 1024, 4224, 20001):
    x, residual, weight = normals(5, width), normals(5, width), normals(width)
    differentiate(cake_jit.rms_norm(x, weight))
    differentiate(sum(cake_jit.add_rms_norm(x, residual, weight)))
    for name in ("mxfp8", "fp8_block", "fp8_row") * (width % 128 == 0):
        cake_jit.rms_norm_quantize(x.detach(), weight.detach(), format=name)

for width, inplace in itertools.product((7, 9001, 50257, 131072), (False, True)):
    target = torch.tensor([0, width - 1, -100], device=DEVICE)
    differentiate(cake_jit.cross_entropy(normals(3, width).clone(), target, inplace=inplace))

for tokens, depth in itertools.product((1, 3, 9, 20, 40, 70), (37, 4200)):
    cake_jit.reproducible_linear(normals(tokens, depth).detach(), normals(45, depth).detach())

torch.cuda.synchronize()
print("launched")
