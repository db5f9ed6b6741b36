import torch
from contract.cases import Example

BLOCKS = {"format": "fp8_block", "scale_layout": "column_major_aligned"}
PADDED_FP4 = {"format": "mxfp4", "colwise": True, "pad_to": 32}


def _scale(t):
    return t.weight(dtype=torch.float32).abs()


EXAMPLES = [
    Example("act", lambda t: {"x": t.rows(40), "activation": "relu2"}, differentiable=True),
    Example("act_quantize", lambda t: {"x": t.rows(96), "activation": "gelu", "colwise": True}),
    Example(
        "act_quantize_backward",
        lambda t: {"x": t.rows(40), "grad_output": t.rows(40), "activation": "relu2"},
    ),
    Example("gated_act", lambda t: {"x": t.rows(96), "interleaved": False}, differentiable=True),
    Example(
        "gated_act",
        lambda t: {"x": t.rows(40), "up": t.rows(40), "row_weights": t.rows(dtype=torch.float32)},
        differentiable=True,
    ),
    Example("quantize", lambda t: {"x": t.rows(96), "colwise": True}),
    Example("quantize", lambda t: {"x": t.rows(40), "format": "fp8_tensor", "scale": _scale(t)}),
    Example("gated_act_quantize", lambda t: {"x": t.rows(512), **BLOCKS}),
    Example(
        "gated_act_quantize", lambda t: {"x": t.rows(96), "format": "nvfp4", "scale": _scale(t)}
    ),
    Example("quantize", lambda t: {"x": t.rows(96), **PADDED_FP4}),
    Example("gated_act_quantize_backward", lambda t: {"x": t.rows(64), "grad_output": t.rows(32)}),
    Example("silu_and_mul_mxfp8_quantize", lambda t: {"gated_input": t.rows(64)}),
    Example(
        "silu_and_mul_mxfp8_quantize_backward",
        lambda t: {"gated_input": t.rows(64), "grad_output": t.rows(32)},
    ),
]
