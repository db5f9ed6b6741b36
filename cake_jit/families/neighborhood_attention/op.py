"""Attention over a window of keys around each query. See docs/other-layers.md."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output
from cake_jit.ops.op import Op
from cake_jit.ops.views import ANY_STRIDES

MAX_WIDTH = 256  # kMaxCols of problem.h


class Settings(NamedTuple):
    """With `by_token`, results lie in memory as `[batch, length, heads, dim]`."""

    window: int
    dilation: int = 1
    scale: float | None = None
    by_token: bool = False


def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int, dilation: int = 1, scale: float | None = None
) -> Tensor:
    """Query i attends to the keys i + d * `dilation`, for abs(d) <= `window` // 2, that exist.

    Args:
        q: BF16, FP16 or FP32 `[batch, heads, length, dim]`, with any strides between its rows, and
            `dim` up to 256. If it is a transposed `[batch, length, heads, dim]`, so is the result.
        k: Like `q`.
        v: Like `q`.
        window: An odd number of keys.
        dilation: The distance between them.
        scale: Multiplies the scores. By default, 1 / sqrt(`dim`).
    """
    by_token = isinstance(q, Tensor) and _is_by_token(q)
    return ATTENTION(q, k, v, Settings(window, dilation, scale, by_token))[0]


def _is_by_token(q: Tensor) -> bool:
    if q.dim() != 4 or q.layout is not torch.strided or q.is_nested:
        return False
    return True if q.stride(1) < q.stride(2) else False  # noqa: SIM210, as it may be symbolic


def _plan(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Launch:
    check.expect_rows("q", q)
    if q.dim() != 4:
        raise check.refuse_shape("q", q, "shape [batch, heads, length, dim]")
    width = q.shape[-1]
    if not 1 <= width <= MAX_WIDTH:
        raise check.refuse_shape("q", q, f"a last dimension from 1 to {MAX_WIDTH}")
    check.expect_like("k", k, q, q.shape)
    check.expect_like("v", v, q, q.shape)

    window, dilation, scale, by_token = settings
    _expect_positive("window", window)
    if window % 2 == 0:
        raise ValueError(f"window must be odd, so that a query is in its middle, got {window}")
    _expect_positive("dilation", dilation)
    largest = torch.finfo(torch.float32).max
    scale = width**-0.5 if scale is None else check.expect_number("scale", scale, -largest, largest)
    options, outputs = {"dtype": FLOATS[q.dtype]}, [_result("out", q, by_token)]
    return Launch("neighborhood_attention.fwd", width, options, (window, dilation, scale), outputs)


def _plan_backward(q: Tensor, k: Tensor, v: Tensor, out_grad: Tensor, settings: Settings) -> Launch:
    launch = _plan(q, k, v, settings)
    check.expect_like("out_grad", out_grad, q, q.shape)
    return launch._replace(
        form="neighborhood_attention.bwd",
        outputs=[_result(f"{name}_grad", q, settings.by_token) for name in "qkv"],
        workspace=partial(_workspace, q, settings.dilation),
    )


def _expect_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not 1 <= value < 2**63:
        raise ValueError(f"{name} must be from 1 to 2^63 - 1, got {value}")


def _result(name: str, q: Tensor, by_token: bool) -> Output:
    _, heads, length, width = q.shape
    strides = (length * heads * width, width, heads * width, 1)
    return Output(name, q.shape, q.dtype, strides if by_token else None)


def _workspace(q: Tensor, dilation: int) -> Output:
    """A `QueryStats` for every slot of problem.h."""
    batch, heads, length, _ = q.shape
    slots = length + -length % dilation if dilation < length else length
    return Output("workspace", (batch * heads * slots, 3), torch.float32)


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    *tensors, ctx.settings = args
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, out_grad: Tensor) -> dict[str, Tensor]:
    return dict(zip("qkv", BACKWARD(*ctx.saved_tensors, out_grad, ctx.settings), strict=True))


_op = partial(Op, strided=dict.fromkeys(("q", "k", "v", "out_grad"), ANY_STRIDES))
ATTENTION = _op("neighborhood_attention", _plan, save=_save, backward=_backward)
BACKWARD = _op("neighborhood_attention_backward", _plan_backward)
