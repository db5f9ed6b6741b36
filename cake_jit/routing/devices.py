"""Which architecture and name a device has."""

import functools
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from cake_jit.errors import CakeJitError
from cake_jit.jit import arch as archs

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int"


class Target(NamedTuple):
    arch: str
    device_index: int


def target_of(device: Device) -> Target:
    """Raises `ValueError` or `CakeJitError` for a device that there are no kernels for."""
    import torch  # whoever has a device has torch; prewarming does without

    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be like 'cpu' or 'cuda:0', got {device!r}") from None
    if device.type == "cpu":
        return Target(archs.CPU, 0)
    if device.type != "cuda":
        raise ValueError(f"device must be the CPU or an NVIDIA GPU, got {device}")
    if torch.version.hip:
        raise ValueError(
            f"ROCm is not supported: {device} is an AMD GPU in torch {torch.__version__}"
        )
    if not torch.cuda.is_available():
        raise CakeJitError(f"torch {torch.__version__} finds no CUDA device")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


def gpu_name(target: Target) -> str:
    """What records' `device` is matched against. It is empty for the CPU."""
    return "" if target.arch == archs.CPU else _name(target.device_index)


@functools.cache
def _name(index: int) -> str:
    import torch

    return torch.cuda.get_device_name(index)


@functools.cache
def _gpu(index: int) -> Target:
    import torch

    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"device must be one of the {count} that torch sees, got cuda:{index}")
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except torch.cuda.DeferredCudaCallError as error:
        raise CakeJitError(f"torch cannot initialize CUDA: {error}") from error
    number = major * 10 + minor
    if number < archs.OLDEST:
        raise CakeJitError(f"cuda:{index} is sm_{number}; sm_{archs.OLDEST} or later is needed")
    if number not in archs.FIRST_CUDA:
        raise CakeJitError(
            f"cuda:{index} is sm_{number}, which this release of cake_jit has no kernels for; "
            "upgrade cake_jit"
        )
    return Target(archs.from_capability(number), index)
