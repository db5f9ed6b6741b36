"""Targets, and a vocabulary that may be split over the ranks of a process group."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.ops.arguments import expect_device, expect_tensor, refuse_shape
from cake_jit.scalars import as_builtin


def expect_integer(name: str, value: object, least: int) -> int:
    value = as_builtin(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be from {least} to 2^63 - 1, got {value}")
    return value


def checked_target(target: Tensor, beside: Tensor) -> Tensor:
    """`beside` has one more dimension. Returns int64."""
    expect_tensor("target", target, torch.int64, torch.int32)
    expect_device("target", target, beside.device)
    if target.shape != beside.shape[:-1]:
        raise refuse_shape(
            "target", target, f"shape {list(beside.shape[:-1])}, as the classes come last"
        )
    return target.long()


def checked_shard(group: Any, vocab_start: int | None, width: int) -> tuple[str | None, int]:
    """The group's name, which an op can take, and this rank's first class."""
    if vocab_start is not None:
        vocab_start = expect_integer("vocab_start", vocab_start, 0)
    if group is None:
        if vocab_start:
            raise ValueError(f"vocab_start needs group=, got {vocab_start} without one")
        return None, 0
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"group must be a torch.distributed process group, got {type(group).__name__}"
        )
    return group.group_name, group.rank() * width if vocab_start is None else vocab_start


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore


def all_gather(own: Tensor, group: torch.distributed.ProcessGroup) -> Tensor:
    """Every rank's, along a new first dimension."""
    gathered = own.new_empty(group.size(), *own.shape)
    renamed = getattr(torch.distributed, "all_gather_single", None)  # the old name warns
    (renamed or torch.distributed.all_gather_into_tensor)(gathered.flatten(0, 1), own, group)
    return gathered


def vocabulary_of(shards: Iterable[Sequence[int]]) -> int:
    """From each rank's first class and width."""
    end = 0
    for rank, (start, width) in enumerate(shards):
        if start != end:
            raise ValueError(
                f"vocab_start must be {end} on rank {rank}, got {start}; uneven shards need it"
            )
        end += width
    return end


def check_targets(target: Tensor, vocabulary: int, ignore_index: int) -> None:
    """For the CPU. A GPU would have to be waited for, and gives NaN instead."""
    wrong = target[((target < 0) | (target >= vocabulary)) & (target != ignore_index)]
    if len(wrong):
        raise ValueError(
            f"target must be from 0 to {vocabulary - 1}, or ignore_index, got {int(wrong[0])}"
        )
