"""What the general functions do not offer is refused by name, with what they do."""

import pytest
import torch

from cake_jit import (
    Activation,
    dequantize,
    gated_act,
    gated_act_quantize,
    gated_act_quantize_backward,
    quantize,
)

X = torch.zeros(4, 256, dtype=torch.bfloat16)
HALF, INTS, ONE = X[:, :128], torch.zeros(4, dtype=torch.int32), torch.ones(1)


def backward(x=X, **keywords):
    return gated_act_quantize_backward(x, grad_output=x[:, : x.shape[1] // 2], **keywords)


VALUE_ERRORS = [
    (lambda: Activation("mish"), "unknown activation 'mish'.*silu.*gelu_tanh"),
    (lambda: Activation("gelu", alpha=2), "alpha is offered with 'silu' only"),
    (lambda: Activation(limit=0), "limit must be positive"),
    (lambda: Activation(gate_scale=float("nan")), "gate_scale must be finite"),
    (lambda: Activation(up_offset=1e39), "up_offset must be finite in float32"),
    (lambda: gated_act(X, activation="gleu"), "did you mean 'gelu'"),
    (lambda: gated_act(X[:, 1:]), r"x must have 2K columns .*got shape \[4, 255\]"),
    (lambda: gated_act(X[0, 0]), "x must have at least 1 dimension"),
    (lambda: gated_act(X, HALF), r"up must have shape \[4, 256\], got shape \[4, 128\]"),
    (lambda: gated_act(X, X, interleaved=True), "up must be None when interleaved=True"),
    (lambda: gated_act(X, out=X.clone()), r"out must have shape \[4, 128\]"),
    (lambda: gated_act(X, out=X.clone()[:, :128]), "out must be contiguous"),
    (lambda: gated_act(X, X, out=X), "out must not overlap x"),
    (lambda: gated_act(X, row_weights=ONE), r"row_weights must have shape \[4\] or \[4, 1\]"),
    (lambda: gated_act(X, counts=INTS), "x must have 3 dimensions with counts"),
    (lambda: gated_act(X[None], counts=INTS), r"counts must have shape \[1\], got shape \[4\]"),
    (lambda: gated_act(X[None], expert_ends=INTS), "x must have 2 dimensions with expert_ends"),
    (lambda: gated_act(X, expert_ends=INTS[None]), r"expert_ends must have shape \[experts\]"),
    (lambda: gated_act(X, expert_ends=INTS, expert_alignment=0), "expert_alignment must be"),
    (lambda: gated_act(X, counts=INTS, expert_ends=INTS), "not both"),
    (lambda: quantize(X, format="fp8"), "unknown format 'fp8'.*mxfp8, mxfp4, nvfp4, fp8_block"),
    (lambda: quantize(X, scale_layout="packed"), "mxfp8 scale_layout 'packed'.*swizzled, linear"),
    (lambda: quantize(X, format="fp8_row", colwise=True), "colwise=True is not offered.*fp8_block"),
    (lambda: quantize(X, format="fp8_block", scale_layout="packed"), "pass pow2_scales=True"),
    (lambda: quantize(X, format="fp8_tensor"), "needs scale="),
    (lambda: quantize(X, format="fp8_tensor", scale=INTS.float()), "scale must have one element"),
    (
        lambda: quantize(X, scale=ONE),
        "scale is not offered with format 'mxfp8', only with fp8_tensor",
    ),
    (lambda: quantize(X, amax_floor=1e-4), "amax_floor is not offered with format 'mxfp8'"),
    (lambda: quantize(X, format="fp8_row", amax_floor=0), "amax_floor must be a number from"),
    (lambda: quantize(X, colwise=True, pad_to=48), "pad_to must be 1, 16, 32, 64 or 128, got 48"),
    (
        lambda: quantize(X[:, :40], format="nvfp4"),
        "K must be a multiple of 16 in format 'nvfp4', got 40",
    ),
    (lambda: gated_act_quantize(X[:, :96], format="mxfp4"), "K must be a multiple of 32 .* got 48"),
    (
        lambda: quantize(X, format="mxfp4", colwise=True),
        "M must be a multiple of 32 .*pass pad_to=32",
    ),
    (lambda: quantize(X, format="nvfp4", colwise=True), "colwise=True is not offered.*mxfp4"),
    (lambda: quantize(X, format="nvfp4", pow2_scales=True), "pow2_scales is not offered"),
    (lambda: backward(format="nvfp4"), "backward is not offered with format 'nvfp4'"),
    (lambda: quantize(X[0]), "x must have at least 2 dimensions"),
    (
        lambda: quantize(X, format="fp8_block", out=(None, None, torch.empty(4, 2), None)),
        r"row_scales must have strides \[1, 4\], got strides \[2, 1\]",
    ),
    (lambda: backward(HALF, format="fp8_block"), "K a multiple of 128"),
    (lambda: backward(row_weights_grad=INTS.float()), "row_weights_grad needs row_weights"),
    (
        lambda: backward(row_weights=INTS.float(), row_weights_grad=ONE),
        "row_weights_grad must have",
    ),
    (
        lambda: dequantize(*quantize(X, format="fp8_row")[::2], format="fp8_block"),
        "scales must have",
    ),
    (
        lambda: dequantize(
            *quantize(X, format="fp8_block", colwise=True)[1::2], format="fp8_block"
        ),
        "pass colwise=True",
    ),
]
TYPE_ERRORS = [
    (lambda: Activation(limit="7"), "limit must be a number, got str"),
    (lambda: gated_act(X, activation=torch.nn.SiLU()), "a name or a cake_jit.Activation, got SiLU"),
    (lambda: gated_act(X, activation=["silu"]), "a name or a cake_jit.Activation, got list"),
    (
        lambda: gated_act(X.double()),
        "x must have dtype bfloat16 or float16 or float32, got float64",
    ),
    (lambda: gated_act(None), "x must be a tensor, got NoneType"),
    (lambda: gated_act(X, X.float()), "up must have dtype bfloat16, got float32"),
    (lambda: gated_act(X, row_weights=0.5), "row_weights must be a tensor, got float"),
    (lambda: gated_act(X[:, None], counts=INTS.long()), "counts must have dtype int32, got int64"),
    (lambda: gated_act(X, out=HALF.float()), "out must have dtype bfloat16"),
    (lambda: quantize(X, pad_to=16.0), "pad_to must be an integer, got float"),
    (lambda: quantize(X, pad_to=True), "pad_to must be an integer, got bool"),
    (lambda: gated_act_quantize(X, format="fp8_tensor", scale=0.5), "scale must be a tensor"),
    (lambda: gated_act_quantize_backward(X, grad_output=None), "grad_output must be a tensor"),
]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [(call, ValueError, words) for call, words in VALUE_ERRORS]
    + [(call, TypeError, words) for call, words in TYPE_ERRORS],
)
def test_refusal(call, error, words):
    gated_act(X), gated_act(X, X), quantize(X)  # a shape that has been seen skips Python's checks
    with pytest.raises(error, match=words):
        call()
