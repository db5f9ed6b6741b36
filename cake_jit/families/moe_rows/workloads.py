"""Workloads of the `moe_rows` family. A shape is tokens x width x experts x top_k."""

import torch
from torch import Tensor

from cake_jit.families.moe_rows import op
from cake_jit.families.moe_rows.op import Order
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.workload import Function, Shape, Workload, expect_sizes, normals


def shapes(form: str, device: torch.device) -> list[Shape]:
    tokens = [1, 256, 8192] if device.type == "cuda" else [256]
    return [(each, 2048, 128, 8) for each in tokens]


def uniform_ids(normal: Function, tokens: int, experts: int, top_k: int) -> Tensor:
    ids: Tensor = normal(tokens, experts, dtype=torch.float32).topk(top_k).indices
    return ids.int()


def order_of(ids: Tensor, experts: int) -> Order:
    """What `op.sort` must give."""
    bins = ids.flatten().where((ids.flatten() >= 0) & (ids.flatten() < experts), experts)
    slots = bins.argsort(stable=True)
    ends = bins.bincount(minlength=experts)[:experts].cumsum(0)
    return Order(
        torch.cat([ends, ends.new_zeros(1)]).int(), slots.int(), slots.argsort().view_as(ids).int()
    )


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    return _with_strays(form, shape, device, 0, options)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    cases = [(1, 8, 1, 1), (37, 1096, 5, 3), (1001, 8, 300, 11), (150, 8, 4096, 7), (9000, 8, 7, 8)]
    found = [_with_strays(form, shape, device, 2, options) for shape in cases]
    return [*found, _on_one_rank(device)] if form.endswith("sort") else found


def _on_one_rank(device: torch.device) -> Workload:
    """It has every third of 12 experts."""
    ids = uniform_ids(normals(device, torch.float32), 50, 14, 3) - 1
    every = torch.arange(12, device=device, dtype=torch.int32)
    expert_map = (every // 3).where(every % 3 == 2, -1)
    local = (ids // 3).where(ids % 3 == 2, -1)
    return Workload.of(op.SORT, (ids, expert_map, 4), lambda: order_of(local, 4))


def _with_strays(
    form: str, shape: Shape, device: torch.device, strays: int, options: dict[str, Value]
) -> Workload:
    """`strays` more ids are drawn from, which are out of range on either side."""
    tokens, width, experts, top_k = expect_sizes(shape, "tokens x width x experts x top_k")
    normal = normals(device, dtype_named(options.get("dtype", "bf16")))
    ids = uniform_ids(normal, tokens, experts + strays, top_k) - strays // 2
    order, weights = order_of(ids, experts), normal(tokens, top_k, dtype=torch.float32)
    if form.endswith("sort"):
        return Workload.of(op.SORT, (ids, None, experts), lambda: order)
    if form.endswith("gather"):
        x = normal(tokens, width)
        return Workload.of(op.GATHER, (x, order.rows), lambda: [x[order.slots // top_k]])

    x = normal(tokens * top_k if form.endswith("combine") else tokens, width)
    is_live, tolerance = order.rows < order.ends[-1], max(torch.finfo(x.dtype).eps, 1e-6)

    def combined() -> list[Tensor]:
        return [(x[order.rows].double() * (weights * is_live)[..., None]).sum(1).to(x)]

    def summed() -> list[Tensor]:
        shares = x.new_zeros(tokens, experts, dtype=torch.float64)
        shares.scatter_add_(1, ids.long().clamp(0, experts - 1), (weights * is_live).double())
        return [(shares.T @ x.double()).to(x)]

    if form.endswith("combine"):
        args = (x, order.rows, order.bounds, weights)
        return Workload.of(op.COMBINE, args, combined, tolerance=tolerance)
    args = (x, order.slots, order.bounds, weights)
    return Workload.of(op.SUM_EXPERTS, args, summed, tolerance=tolerance)
