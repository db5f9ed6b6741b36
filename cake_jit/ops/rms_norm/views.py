"""Which views the kernels reach in place: dense rows, with one or two levels of stride."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from cake_jit.ops.arguments import as_rows, row_levels
from cake_jit.ops.rms_norm.call import Inputs


def readable(inputs: Inputs, results: tuple[Any, ...] = (), total: Tensor | None = None) -> Any:
    """The inputs, with copies of those that the binding cannot take beside these outputs."""
    for tensor in inputs:
        if tensor is not None and (not tensor.is_contiguous() or tensor.is_neg()):
            return [
                each if each is None or _is_nested(each, (*results, total)) else as_rows(each)
                for each in inputs
            ]
    return inputs


def writable(out: Tensor | None, inputs: Inputs, other_out: Any) -> Tensor:
    """`out`, or a new tensor if there is none or the binding cannot write to it."""
    x = inputs[0]
    if out is None:
        return x.new_empty(x.shape)
    if not out.is_contiguous() and _is_nested(out, (*inputs, other_out)):
        (rows, stride), (_, outer_stride) = sorted(row_levels(out), key=lambda level: level[1])
        fits = stride >= out.shape[-1] and outer_stride >= (rows - 1) * stride + out.shape[-1]
    else:
        fits = as_rows(out) is out
    return out if fits else x.new_empty(out.shape)


def _is_nested(tensor: Tensor, others: Iterable[Any]) -> bool:
    """Whether its rows have two levels of stride, and it is apart from `others` or is one of them.

    The binding would take views that interleave in one buffer for views that overlap.
    """
    if tensor.is_contiguous() or tensor.is_neg() or tensor.stride(-1) != 1:
        return False
    if len(row_levels(tensor)) != 2:
        return False
    storage = tensor.untyped_storage()
    return not any(
        isinstance(each, Tensor)
        and each.untyped_storage() is storage
        and not each.is_set_to(tensor)
        for each in others
    )
