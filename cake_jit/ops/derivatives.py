"""The ops have first derivatives in reverse mode. PyTorch would take any others for zero."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def refuse_second_order(function: str) -> None:
    """For a backward. `once_differentiable` lets `torch.autograd.grad` pass without an error."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"cake_jit's {function} has no second derivative, so create_graph=True cannot be used"
        )


def refuse_tangents(function: str, *tensors: object) -> None:
    if forward_ad._current_level < 0:
        return
    for each in tensors:
        if isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"cake_jit's {function} has no forward-mode derivative")
