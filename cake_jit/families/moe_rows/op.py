"""Takes tokens to their experts and back, for `moe_experts`, which has checked the tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output
from cake_jit.ops.op import Op

_MAX_SORT_CTAS = 64  # kMaxSortCtas of problem.h


class Order(NamedTuple):
    """Slot `t * top_k + k` is token t's k-th choice, and the rows are the slots by expert.

    Slots whose id is out of range come after every expert's rows. All three are int32.
    """

    bounds: Tensor  # `ends`, and then a zero that a grouped GEMM counts its tiles with
    slots: Tensor  # of each row
    rows: Tensor  # of each slot, as [tokens, top_k]

    @property
    def ends(self) -> Tensor:
        """Of each expert's rows."""
        return self.bounds[:-1]


def sort(ids: Tensor, experts: int, expert_map: Tensor | None = None) -> Order:
    """`expert_map` has, as int32, this rank's expert for each id, or -1."""
    return Order(*SORT.run((ids, expert_map, experts)))


def gather(x: Tensor, order: Order) -> Tensor:
    """Each row's token."""
    result: Tensor = GATHER.run((x, order.rows))[0]
    return result


def combine(
    x: Tensor, order: Order, weights: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """The sum of each token's rows, in FP32 and in the order of its choices."""
    buffers = () if out is None else (out,)
    result: Tensor = COMBINE.run((x, order.rows, order.bounds, weights), buffers)[0]
    return result


def sum_experts(x: Tensor, order: Order, weights: Tensor | None = None) -> Tensor:
    """The sum of each expert's rows. With `weights`, `x` has the tokens, and they are weighted."""
    result: Tensor = SUM_EXPERTS.run((x, order.slots, order.bounds, weights))[0]
    return result


def _plan_sort(ids: Tensor, expert_map: Tensor | None, experts: int) -> Launch:
    shapes = [(experts + 1,), (ids.numel(),), ids.shape]
    outputs = [Output(*each, torch.int32) for each in zip(Order._fields, shapes, strict=True)]
    workspace = Output("workspace", (_MAX_SORT_CTAS, experts + 1), torch.int32)
    return Launch("moe_rows.sort", ids.shape[0], {}, (), outputs, lambda: workspace)


def _plan_gather(x: Tensor, rows: Tensor) -> Launch:
    return _launch("gather", x, rows.shape[0], rows.numel())


def _plan_combine(x: Tensor, rows: Tensor, ends: Tensor, weights: Tensor | None) -> Launch:
    return _launch("combine", x, rows.shape[0], rows.shape[0])


def _plan_sum_experts(x: Tensor, slots: Tensor, ends: Tensor, weights: Tensor | None) -> Launch:
    return _launch("sum_experts", x, x.shape[0], ends.shape[0] - 1)


def _launch(form: str, x: Tensor, size: int, result_rows: int) -> Launch:
    out = Output("out", (result_rows, x.shape[1]), x.dtype)
    return Launch(f"moe_rows.{form}", size, {"dtype": FLOATS[x.dtype]}, (), [out])


SORT = Op("_moe_sort", _plan_sort)
GATHER = Op("_moe_gather", _plan_gather)
COMBINE = Op("_moe_combine", _plan_combine)
SUM_EXPERTS = Op("_moe_sum_experts", _plan_sum_experts)
