"""Which architecture a device has."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from cake_jit.errors import CakeJitError
from cake_jit.jit import arch as archs

if TYPE_CHECKING:
    import torch

    Device = torch.device | str | int


class Target(NamedTuple):
    arch: str
    device_index: int


def target_of(device: Device) -> Target:
    import torch  # whoever has a device has torch; prewarming does without

    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be like 'cpu' or 'cuda:0', got {device!r}") from None
    if device.type == "cpu":
        return Target(archs.CPU, 0)
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"device must be the CPU or an NVIDIA GPU, got {device}")
    if not torch.cuda.is_available():
        raise CakeJitError(f"torch {torch.__version__} finds no CUDA device")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Target:
    import torch

    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"device must be one of the {count} that torch sees, got cuda:{index}")
    major, minor = torch.cuda.get_device_capability(index)
    if major * 10 + minor < archs.OLDEST:
        raise CakeJitError(
            f"cuda:{index} is sm_{major}{minor}; sm_{archs.OLDEST} or later is needed"
        )
    return Target(archs.from_capability(major * 10 + minor), index)
