"""Fused SwiGLU + MXFP8 quantization, forward and backward."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from cake_jit.ops import library
from cake_jit.ops.arguments import as_rows, expect_device, expect_tensor, refuse_shape
from cake_jit.ops.outputs import (
    NO_BUFFERS,
    SCALES,
    Buffers,
    Outputs,
    check_buffers,
    new_empties,
    shared_empties,
)
from cake_jit.quantized import BLOCK, Quantized
from cake_jit.routing.dispatch import load

Inputs = tuple[Tensor, ...]  # gated_input, and in backward grad_output

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_SEQUENCES = (tuple, list)
_MAX_PLANS = 4096


def silu_and_mul_mxfp8_quantize(
    gated_input: Tensor, *, rowwise: bool = True, colwise: bool = False, out: Buffers | None = None
) -> Quantized:
    """Quantizes silu(gate) * up to MXFP8.

    Args:
        gated_input: BF16 `[..., M, 2K]`: gate columns, then up. K is a multiple of 32.
        rowwise: Quantize in blocks of 32 along each row.
        colwise: Quantize in blocks of 32 along each column.
        out: Buffers laid out as the result. Those that are `None` are allocated.

    Returns:
        E4M3 codes `[M, K]` and swizzled E8M0 scales for each side. They have no gradient.
    """
    return _quantize((gated_input,), bool(rowwise), bool(colwise), out)


def silu_and_mul_mxfp8_quantize_backward(
    gated_input: Tensor,
    grad_output: Tensor,
    *,
    rowwise: bool = True,
    colwise: bool = False,
    out: Buffers | None = None,
) -> Quantized:
    """Quantizes the gradient of silu(gate) * up with respect to `gated_input` to MXFP8.

    `grad_output` is BF16 `[..., M, K]` and the codes are `[M, 2K]`. The other arguments are those
    of `silu_and_mul_mxfp8_quantize`.
    """
    return _quantize((gated_input, grad_output), bool(rowwise), bool(colwise), out)


def _check(inputs: Inputs, rowwise: bool, colwise: bool, out: Buffers | None = None) -> Outputs:
    x = inputs[0]
    expect_tensor("gated_input", x, torch.bfloat16)
    if x.dim() < 2:
        raise refuse_shape("gated_input", x, "at least 2 dimensions")
    if x.shape[-1] % (2 * BLOCK):
        raise refuse_shape("gated_input", x, f"2K columns with K a multiple of {BLOCK}")
    if x.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"gated_input must be on the CPU or an NVIDIA GPU, got {x.device}")
    k = x.shape[-1] // 2
    for grad in inputs[1:]:
        expect_tensor("grad_output", grad, torch.bfloat16)
        expect_device("grad_output", grad, x.device)
        if grad.shape != (*x.shape[:-1], k):
            raise refuse_shape("grad_output", grad, f"shape {[*x.shape[:-1], k]}")
    if not (rowwise or colwise):
        raise ValueError("at least one of rowwise and colwise must be true, got neither")
    if out is not None:
        check_buffers(out, x.device, rowwise, colwise)
    return Outputs(x.shape, k * len(inputs), rowwise, colwise)


class _Plan:
    """What eager calls of one form, shape and device have in common."""

    def __init__(self, inputs: Inputs, outputs: Outputs) -> None:
        x, both = inputs[0], outputs.rowwise and outputs.colwise
        direction = "fwd" if len(inputs) == 1 else "bwd"
        sides = "both" if both else "row" if outputs.rowwise else "col"
        self.binding = load(f"gated_act.mxfp8_{direction}_{sides}", x.device, x.numel() // 2)
        self.complete = outputs.complete
        self.codes, self.scales = shared_empties(x.device)
        self.written = None if both else slice(outputs.colwise, None, 2)
        self.on_cpu = x.is_cpu


_plans: dict[tuple[object, ...], _Plan] = {}


def _run(inputs: Inputs, rowwise: bool, colwise: bool, out: Buffers | None) -> Quantized:
    """The eager call. After a shape's first, it leaves the checks to the binding."""
    x = inputs[0]
    try:
        key = (x.shape, x.device, len(inputs), rowwise, colwise)
        if (plan := _plans.get(key)) is None:
            outputs = _check(inputs, rowwise, colwise, out)
            if x.is_meta:
                return _call_op(inputs, rowwise, colwise, out)
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            plan = _plans[key] = _Plan(inputs, outputs)
        if plan.on_cpu:
            torch.get_num_threads()  # applies `torch.set_num_threads` to a new thread
        result = plan.complete(NO_BUFFERS if out is None else out, plan.codes, plan.scales)
        last = inputs[-1]
        dense = x.is_contiguous() and last.is_contiguous() and not (x.is_neg() or last.is_neg())
        plan.binding(*((inputs if dense else tuple(map(as_rows, inputs))) + result))
    except Exception:
        try:
            _check(inputs, rowwise, colwise, out)  # names the cause, where the failure may not
        except (TypeError, ValueError) as cause:
            raise cause from None
        raise
    if out is not None:
        # So that autograd notices the writes.
        _increment_version(result if plan.written is None else result[plan.written])
    return result


def _quantize(inputs: Inputs, rowwise: bool, colwise: bool, out: Buffers | None) -> Quantized:
    if not library.is_observed():
        buffers = out if isinstance(out, _SEQUENCES) else (out,)
        if _PLAIN.issuperset(map(type, (*inputs, *buffers))):
            return _run(inputs, rowwise, colwise, out)
    return _call_op(inputs, rowwise, colwise, out)


# torch.ops.cake_jit. Each function has a functional op, and an `_out` op that fills buffers.


def _call_op(inputs: Inputs, rowwise: bool, colwise: bool, out: Buffers | None) -> Quantized:
    outputs = _check(inputs, rowwise, colwise, out)
    functional, mutating = _FORWARD_OPS if len(inputs) == 1 else _BACKWARD_OPS
    if out is None:
        return Quantized(*functional(*inputs, rowwise, colwise))
    # Inductor cannot mutate an E8M0 tensor, so scales that are allocated here start as bytes.
    buffers = list(outputs.complete(out, *new_empties(inputs[0], torch.uint8)))
    enabled = [rowwise, colwise, rowwise, colwise]
    mutating(*inputs, *[buffers[i] if enabled[i] else None for i in range(4)])
    for i in (2, 3):
        if out[i] is None:
            buffers[i] = buffers[i].view(SCALES)
    return Quantized(*buffers)


def _functional(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (rowwise, colwise) = arguments[:-2], arguments[-2:]
    out: list[Tensor | None] = [None] * 4
    if not (rowwise and colwise):
        out[rowwise::2] = new_empties(inputs[0])  # an op's results must be its own
    return tuple(_run(inputs, rowwise, colwise, out))


def _functional_fake(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (rowwise, colwise) = arguments[:-2], arguments[-2:]
    return tuple(_check(inputs, rowwise, colwise).complete(NO_BUFFERS, *new_empties(inputs[0])))


def _mutating(*arguments: Any) -> None:
    inputs, out = arguments[:-4], arguments[-4:]
    _run(inputs, *_sides_of(out), out)


def _mutating_fake(*arguments: Any) -> None:
    inputs, out = arguments[:-4], arguments[-4:]
    _check(inputs, *_sides_of(out), out)


def _sides_of(out: Buffers) -> tuple[bool, bool]:
    given = [buffer is not None for buffer in out]
    if given[:2] != given[2:]:
        raise ValueError("a side's output and scales must both be tensors or both be None")
    return given[0], given[1]


def _define(name: str, inputs: str) -> tuple[Any, Any]:
    results = "(Tensor, Tensor, Tensor, Tensor)"
    buffers = (
        "Tensor(a!)? row_output, Tensor(b!)? col_output, "
        "Tensor(c!)? row_scales, Tensor(d!)? col_scales"
    )
    functional = f"{name}({inputs}, bool rowwise, bool colwise) -> {results}"
    return (
        library.define(functional, _functional, _functional_fake),
        library.define(f"{name}_out({inputs}, {buffers}) -> ()", _mutating, _mutating_fake),
    )


_FORWARD_OPS = _define("silu_and_mul_mxfp8_quantize", "Tensor gated_input")
_BACKWARD_OPS = _define(
    "silu_and_mul_mxfp8_quantize_backward", "Tensor gated_input, Tensor grad_output"
)
