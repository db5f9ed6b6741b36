"""Has a recomputation take the path that the forward took.

Non-reentrant checkpointing needs both to save the same tensors. But a hook that decided the path
may be gone by then, or one may have come.
"""

import inspect
import weakref
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import _CheckpointFrame

Path = TypeVar("Path")

_paths: weakref.WeakKeyDictionary[_CheckpointFrame, dict[int, Any]] = weakref.WeakKeyDictionary()


def as_in_forward(owner: object, path: Path) -> Path:
    """`path`, unless this module or patch has already taken one in the running checkpoint."""
    frame = None if is_dynamo_compiling() else _running_checkpoint()
    if frame is None:
        return path
    first: Path = _paths.setdefault(frame, {}).setdefault(id(owner), path)
    return first


def _running_checkpoint() -> _CheckpointFrame | None:
    """Its hook for saved tensors refers to it: directly in forward, and weakly in recomputation."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != _CheckpointFrame.__module__:
        return None
    for cell in pack.__closure__:
        value = cell.cell_contents
        frame = value() if isinstance(value, weakref.ref) else value
        if isinstance(frame, _CheckpointFrame):
            return frame
    return None
