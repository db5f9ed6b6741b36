"""Quantizes the activation and gradient of a real MLP with six MXFP8 forms, and shows the error.

Needs transformers and downloads the model. For a GPU host with no network, run it with --save
elsewhere and with --load there.
"""

import argparse
import sys
from pathlib import Path

import torch

import cake_jit
from cake_jit import reference

TEXT = """
A lighthouse keeper's day was ruled by the lamp. At dusk the wick was trimmed and lit, and every
few hours the clockwork that turned the lens had to be wound by hand. Each station flashed in its
own rhythm, so that a navigator who counted the seconds between flashes could look up the pattern
in a book and know which headland lay ahead. At dawn the keeper put the light out, drew curtains
to keep the sun from cracking the prisms, and polished the soot from the glass. Then came the log:
the weather, the oil burned, the ships that passed. In fog there was a bell to ring as well,
sometimes for days. Electricity ended the trimming of wicks, and timers ended the winding. Most
towers now stand empty, and a technician calls twice a year to change a bulb and check the
batteries.
"""


def capture(name, layer, text):
    """One MLP's gate and up, and the gradient of the language-model loss at their product."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        sys.exit(f"cannot fetch {name}: {error}")
    tokens = tokenizer(text, return_tensors="pt", truncation=True).input_ids
    if not 0 <= layer < len(model.model.layers):
        sys.exit(f"--layer must be from 0 to {len(model.model.layers) - 1}, got {layer}")
    if tokens.numel() < 2:
        sys.exit("the text must have at least two tokens")
    model.requires_grad_(False)
    mlp, seen = model.model.layers[layer].mlp, {}
    mlp.gate_proj.register_forward_hook(lambda _, __, output: seen.update(gate=output))
    mlp.up_proj.register_forward_hook(lambda _, __, output: seen.update(up=output))
    mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.update(product=x[0].requires_grad_()))
    loss = model(tokens, labels=tokens).loss
    (grad_output,) = torch.autograd.grad(loss, seen["product"])
    return torch.cat([seen["gate"], seen["up"]], dim=-1)[0], grad_output[0]


def exact(gated_input, grad_output):
    x = gated_input.double().requires_grad_()
    gate, up = x.chunk(2, dim=-1)
    product = torch.nn.functional.silu(gate) * up
    return product.detach(), torch.autograd.grad(product, x, grad_output.double())[0]


def error(codes, scales, truth, colwise):
    if codes.numel() == 0:
        return ""
    values = cake_jit.dequantize(codes, scales, colwise=colwise)
    return f"{(values - truth).norm() / truth.norm():.2%}"


def report(gated_input, grad_output):
    rows, k = grad_output.shape
    print(f"{rows} tokens, K = {k}, on {gated_input.device}; error against float64, by norm")
    print(f"{'':<14} {'rowwise':>8} {'colwise':>8}  reference's bytes")
    product, gradient = exact(gated_input, grad_output)
    all_equal = True
    for label, name, inputs, truth in [
        ("forward", "silu_and_mul_mxfp8_quantize", [gated_input], product),
        ("backward", "silu_and_mul_mxfp8_quantize_backward", [gated_input, grad_output], gradient),
    ]:
        for sides in ("row", "col", "both"):
            chosen = {"rowwise": sides != "col", "colwise": sides != "row"}
            q, expected = (getattr(each, name)(*inputs, **chosen) for each in (cake_jit, reference))
            pairs = zip(q, expected, strict=True)
            equal = all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)
            all_equal &= equal
            by_row = error(q.row_output, q.row_scales, truth, colwise=False)
            by_col = error(q.col_output, q.col_scales, truth, colwise=True)
            print(f"{label:<9}{sides:<5} {by_row:>8} {by_col:>8}  {'equal' if equal else 'DIFFER'}")
    return all_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--text", default=" ".join(TEXT.split()))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, help="also write the tensors to this file")
    parser.add_argument("--load", type=Path, help="take the tensors from a file made by --save")
    args = parser.parse_args()
    tensors = torch.load(args.load) if args.load else capture(args.model, args.layer, args.text)
    if args.save:
        torch.save(tensors, args.save)
    return 0 if report(*(tensor.to(args.device) for tensor in tensors)) else 1


if __name__ == "__main__":
    sys.exit(main())
