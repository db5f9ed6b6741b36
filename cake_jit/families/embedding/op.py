"""A lookup of rows by id, whose gradient has a fixed order. See docs/other-layers.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output
from cake_jit.ops.op import Op

IDS = (torch.int64, torch.int32)
_CHUNK_BYTES, _PIECE_TOKENS = 16, 16  # kChunkBytes and kPieceTokens of problem.h


def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int | None = None) -> Tensor:
    """`weight[ids]`, as `[..., width]`. The dense gradient is summed in FP32, in a fixed order.

    Args:
        ids: int64 or int32, of any shape. One that is out of range raises `ValueError` on the CPU.
            On a GPU it makes its row of the result NaN, and all of the gradient.
        weight: BF16, FP16 or FP32 `[rows, width]`.
        padding_idx: This row is looked up like any other, but its gradient is zero. A negative one
            counts from the end.
    """
    return FORWARD(ids, weight, padding_idx)[0]


def _plan(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Launch:
    check.expect_rows("ids", ids, 0, IDS)
    check.expect_device("weight", check.expect_tensor("weight", weight, *FLOATS), ids.device)
    if weight.dim() != 2:
        raise check.refuse_shape("weight", weight, "2 dimensions")
    _padding_row(padding_idx, weight.shape[0])
    out = Output("out", (*ids.shape, weight.shape[1]), weight.dtype)
    return Launch("embedding.fwd", ids.numel(), {}, (), [out])


def _plan_backward(
    ids: Tensor, grad: Tensor, rows: int | torch.SymInt, padding_idx: int | None
) -> Launch:
    check.expect_rows("grad", grad)
    weight_grad = Output("weight_grad", (rows, grad.shape[-1]), grad.dtype)  # type: ignore[arg-type]

    def workspace() -> Output | None:
        """Has the parts of `Workspace` in problem.h."""
        if ids.is_cpu:
            return None
        chunk_cols, tokens = _CHUNK_BYTES // grad.element_size(), ids.numel()
        partials = tokens // _PIECE_TOKENS * -(-grad.shape[-1] // chunk_cols)
        size = 16 * (1 + tokens) + 4 * (chunk_cols + 1) * partials + int(rows)
        return Output("workspace", (size,), torch.uint8)

    options, scalars = {"dtype": FLOATS[grad.dtype]}, (_padding_row(padding_idx, rows),)
    return Launch("embedding.bwd", ids.numel(), options, scalars, [weight_grad], workspace)


def _padding_row(padding_idx: object, rows: Any) -> int | None:
    if padding_idx is None:
        return None
    if isinstance(padding_idx, bool) or not isinstance(padding_idx, int):
        raise TypeError(f"padding_idx must be an integer or None, got {type(padding_idx).__name__}")
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must be one of the weight's {rows} rows, got {padding_idx}")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    ids, weight, ctx.padding_idx = args
    ctx.rows = weight.shape[0]
    ctx.save_for_backward(ids)


def _backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    return {"weight": BACKWARD(*ctx.saved_tensors, grad, ctx.rows, ctx.padding_idx)[0]}


BACKWARD = Op("embedding_backward", _plan_backward, strided={"grad": 1})
FORWARD = Op("embedding", _plan, save=_save, backward=_backward, strided={"weight": 1})
