"""Counts the bytes that differ between the GPU and the CPU, which compute 2^t differently."""

import sys

import torch

import cake_jit


def main():
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    torch.manual_seed(0)
    x, grad = torch.randn(8192, 16384).bfloat16(), torch.randn(8192, 8192).bfloat16()
    for function, inputs in [
        (cake_jit.silu_and_mul_mxfp8_quantize, [x]),
        (cake_jit.silu_and_mul_mxfp8_quantize_backward, [x, grad]),
    ]:
        on_cpu, on_gpu = function(*inputs), function(*(each.cuda() for each in inputs))
        for name in ("row_output", "row_scales"):
            a, b = (getattr(each, name).view(torch.uint8).cpu() for each in (on_cpu, on_gpu))
            print(
                f"{function.__name__}, {name}: {(a != b).sum().item()} of {a.numel()} bytes differ"
            )


if __name__ == "__main__":
    main()
