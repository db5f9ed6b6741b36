"""The lookup is exact. The gradient's sums are in FP32 or wider, and are rounded once."""

import torch
from torch import Tensor

__all__ = ["embedding"]


def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int | None = None) -> Tensor:
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return torch.nn.functional.embedding(ids, wide, padding_idx).to(weight.dtype)
