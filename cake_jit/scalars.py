"""Numeric arguments, as Python's own numbers.

Convert one before it goes into a cache's key, in which True, 1 and 1.0 are the same.
"""

import numbers
from typing import Any


def as_number(name: str, value: Any) -> float:
    """An int or a float. A bool is refused."""
    if type(value) is float or type(value) is int:
        return value
    number: float = as_builtin(value)
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return number


def as_builtin(value: Any) -> Any:
    """Converts other libraries' scalars, such as NumPy's, and leaves all else as it is."""
    if isinstance(value, int):
        return value
    import torch

    if not torch.compiler.is_dynamo_compiling() or type(value).__module__ != "numpy":
        return _convert(value)
    # Dynamo takes NumPy's scalars for tensors. It can guard on the value of these two, and any
    # other needs a graph break.
    if value.ndim == 0 and torch.as_tensor(value).dtype in (torch.float64, torch.int64):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value.item())
    return torch.compiler.disable(_convert)(value)


def _convert(value: Any) -> Any:
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value
