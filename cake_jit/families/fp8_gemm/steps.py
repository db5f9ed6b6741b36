"""The forms, each on the kernel that its route names, if that can address the tensors.

The decode kernels can quantize as they load, and the GEMM's epilogue quantizes as it stores. So a
step takes `Tokens` of either kind, and launches a quantizer only for a kernel that needs one.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.activation import Activation, activation_options, adjustments
from cake_jit.families.fp8_gemm import general
from cake_jit.families.fp8_gemm.blocks import quantized
from cake_jit.families.fp8_gemm.call import BLOCK, Tokens, Weight
from cake_jit.families.moe_rows.op import Order
from cake_jit.formats import E4M3, ceil_div
from cake_jit.jit.load import Binding
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.views import aligned
from cake_jit.routing.dispatch import find

Optionals = tuple[Tensor | None, Tensor | None]  # gate's and up's


class Gating(NamedTuple):
    activation: Activation
    match_eager: bool


class Kernel(NamedTuple):
    launch: Binding
    is_decode: bool
    takes_values: bool  # 16-bit tokens, as they are


def linear(x: Tokens, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    kernel = kernel_for("fp8_decode.linear", out.device, out.dtype, *out.shape)
    if kernel is None or not can_address(weight.codes):
        general.linear(x, weight, bias, out)
    else:
        kernel.launch(*_input(kernel, x), *weight, _dense(bias), out)


def gate_up(
    x: Tokens,
    gate: Weight,
    up: Weight,
    biases: Optionals,
    gating: Gating,
    kept: Optionals,
    dtype: torch.dtype,
) -> Tokens | None:
    """The activation, or None if it takes `linear` and an activation kernel. Fills `kept` too."""
    tokens, width = x.values.shape[0], gate.codes.shape[0]
    kernel = kernel_for("fp8_decode.gate_up", x.values.device, dtype, tokens, width, gating)
    if kernel is None or not (can_address(gate.codes, 16) and can_address(up.codes, 16)):
        return None
    hidden = _new_hidden(kernel, x.values, tokens, width, dtype)
    by = adjustments(gating.activation)
    kernel.launch(*_input(kernel, x), *gate, *up, *map(_dense, biases), *by, *kept, *hidden)
    return hidden


def experts_linear(
    x: Tokens, weight: Weight, bias: Tensor | None, order: Order, dtype: torch.dtype
) -> Tensor:
    """Rows after the last expert's hold anything."""
    rows, (experts, width, _) = x.values.shape[0], weight.codes.shape
    out = x.values.new_empty((rows, width), dtype=dtype)
    kernel = kernel_for("fp8_decode.experts_linear", out.device, dtype, rows, experts)
    if kernel is None or not can_address(weight.codes):
        general.experts_linear(x, weight, bias, order, out)
    else:
        kernel.launch(*_input(kernel, x), *weight, _dense(bias), order.bounds, out)
    return out


def experts_gate_up(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    order: Order,
    gating: Gating,
    projected: Tensor | None,
) -> Tokens | None:
    """As `gate_up`, for a stack with gate's rows above up's."""
    rows, (experts, both, _) = order.slots.shape[0], weight.codes.shape
    if both % (2 * BLOCK) or not can_address(weight.codes):
        return None
    kernel = kernel_for("fp8_decode.experts_gate_up", x.device, x.dtype, rows, experts, gating)
    if kernel is None:
        return None
    (gate, up), hidden = weight.halves(), _new_hidden(kernel, x, rows, both // 2, x.dtype)
    inputs = (*_input(kernel, Tokens(x), for_gather=True), *gate, *up, *halves(_dense(bias)))
    by = adjustments(gating.activation)
    kernel.launch(*inputs, order.bounds, order.slots, *by, *halves(projected), *hidden)
    return hidden


def halves(merged: Tensor | None) -> Optionals:
    if merged is None:
        return None, None
    gate, up = merged.tensor_split(2, -1)
    return gate, up


@functools.lru_cache(4096)
def kernel_for(
    form: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    weights: int,
    gating: Gating | None = None,
) -> Kernel | None:
    """`weights` counts the experts or, for a dense form, the rows of its weight."""
    if rows == 0:
        return None
    options = {} if gating is None else activation_options(*gating, dtype.itemsize)
    sizes = (ceil_div(rows, weights), rows) if "experts" in form else (rows, weights)
    found = find(form, device, sizes[0], rows=sizes[1], dtype=FLOATS[dtype], **options)
    if found is None:
        return None
    return Kernel(found[1], found[0].startswith("fp8_decode."), takes_values(found[0], rows))


def takes_values(form: str, rows: int) -> bool:
    """Each CTA of a decode kernel quantizes its tokens again. For more, a launch costs less."""
    return form.startswith("fp8_decode.") and rows <= (16 if "experts" in form else 4)


def can_address(codes: Tensor, row_multiple: int = 8) -> bool:
    """Whether a kernel can read this weight, and the rows of its results are aligned."""
    shape, strides = codes.shape, codes.stride()
    return (
        strides[-1] == 1
        and 0 not in shape
        and shape[-2] % row_multiple == 0
        and strides[-2] >= shape[-1]
        and (shape[-1] | strides[-2] | strides[0] | codes.data_ptr()) % 16 == 0
    )


def _input(kernel: Kernel, x: Tokens, for_gather: bool = False) -> Tokens:
    values, scales = x
    if scales is None and not kernel.takes_values:
        return quantized(x, for_gather)
    return Tokens(aligned(values), scales)


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else aligned(bias)


def _new_hidden(kernel: Kernel, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tokens:
    if kernel.is_decode:
        return Tokens(like.new_empty((rows, width), dtype=dtype))
    shape, strides = (rows, ceil_div(width, BLOCK)), (1, rows + -rows % 4)  # as DeepGEMM reads them
    scales = like.new_empty_strided(shape, strides, dtype=torch.float32)
    return Tokens(like.new_empty((rows, width), dtype=E4M3), scales)
