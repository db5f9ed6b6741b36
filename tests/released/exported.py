"""Exports a model that calls every op. Run it with a release installed to record that release.

usage: python tests/released/exported.py tests/fixtures/exported_v1.pt2
"""

import sys

import torch

import cake_jit


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm = torch.nn.Parameter(torch.rand(32))
        self.square = torch.nn.Parameter(torch.randn(32, 32) / 6)

    def forward(self, x, target):
        square, both = self.square, torch.cat([x, x.flip(1)], 1)
        y, total = cake_jit.add_rms_norm(cake_jit.gated_act(both), x, self.norm)
        y = cake_jit.rms_norm(cake_jit.gated_mlp(y, square, square, square) + total, self.norm)
        loss = cake_jit.cross_entropy(y, target) + cake_jit.linear_cross_entropy(y, square, target)
        with torch.no_grad():
            narrow, wide, weight = x.bfloat16(), both.bfloat16(), square.bfloat16()
            quantized = [
                cake_jit.quantize(x),
                cake_jit.gated_act_quantize(both, format="fp8_row"),
                cake_jit.gated_act_quantize_backward(both, grad_output=x),
                cake_jit.silu_and_mul_mxfp8_quantize(wide),
                cake_jit.silu_and_mul_mxfp8_quantize_backward(wide, narrow),
                cake_jit.rms_norm_quantize(x, self.norm),
                cake_jit.add_rms_norm_quantize(x, x.clone(), None, inplace=True)[0],
            ]
            others = [
                cake_jit.reproducible_linear(x, weight),
                cake_jit.gated_act(both, out=torch.empty_like(x)),
                *cake_jit.add_rms_norm(x.clone(), x.clone(), self.norm, inplace=True),
            ]
        return loss, *(each.row_output.float() for each in quantized), *others


def inputs(tokens):
    return torch.linspace(-9, 9, tokens * 32).sin().view(tokens, 32), torch.arange(tokens) % 32


if __name__ == "__main__":
    tokens = torch.export.Dim("tokens", min=2)
    program = torch.export.export(EveryOp(), inputs(4), dynamic_shapes=[{0: tokens}] * 2)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of whoever ran this
    torch.export.save(program, sys.argv[1])
