"""Puts `embedding` into an `nn.Embedding`, for the calls in which it is faster than PyTorch's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from cake_jit.errors import Refusal
from cake_jit.families.embedding.op import IDS, embedding
from cake_jit.nn import sharding
from cake_jit.nn.base import Expected, Plan, TensorPatch
from cake_jit.nn.context import Context
from cake_jit.nn.plain import device_type, parameter, why_no_kernels, why_subclass
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.probe import expect_forward_of
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use

# The gain is in backward, and on a GPU. PyTorch's forward is a copy too, and costs the host less.
FASTER_ON = ("cuda",)
# Up to this many ids, our backward costs the host more than it saves the GPU.
FEW_IDS = 1536
# Our sort reads the ids once for every 512 rows, which must not outweigh reading their gradients.
_MOST_ROWS_PER_COLUMN = 1024


class EmbeddingPatch(TensorPatch):
    def run(self, module: Any, ids: Tensor) -> Any:
        if not torch.is_grad_enabled() or device_type(ids) not in FASTER_ON:
            return self.original(module, ids)
        if not is_compiling() and ids.numel() <= FEW_IDS:
            return self.original(module, ids)
        weight = parameter(module, "weight")
        if not weight.requires_grad or ids.dtype not in IDS or ids.device != weight.device:
            return self.original(module, ids)
        cause = _why_not_dense(module) or _why_not_tensors(ids, weight)
        if cause is None and forbids_compiling():
            cause = why_not_prebuilt(ids.device, _uses(weight))
        if cause:
            return self.run_original(module, ids, cause)
        return embedding(ids, weight, padding_idx=module.padding_idx)

    def uses(self, module: nn.Module, plan: Expected) -> list[Use]:
        weight = parameter(module, "weight")
        return _uses(weight) if plan.backward and weight.dtype in FLOATS else []


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """Quantized and adapted embeddings go by the same name, without being subclasses."""
    if not isinstance(module, nn.Embedding) and type(module).__name__ != "Embedding":
        return None
    expect_forward_of(module, nn.Embedding)
    assert isinstance(module, nn.Embedding)
    context.shapes.expect_known(module)
    if "weight" not in context.shapes.of(module):
        raise Refusal("its weight is computed, and not a parameter")
    if module.num_embeddings > _MOST_ROWS_PER_COLUMN * module.embedding_dim:
        raise Refusal("it has so many narrow rows that PyTorch's backward can be faster")
    cause = _why_not_dense(module)
    if "weight" in module._parameters and not sharding.is_gathered_by_fsdp2(module):
        cause = cause or why_subclass(parameter(module, "weight"), "weight")
    if cause:
        raise Refusal(cause)
    return Plan("embedding, when it is trained on a GPU", ((module, EmbeddingPatch(module)),))


def _why_not_dense(module: Any) -> str | None:
    if module.max_norm is not None:
        return "it has max_norm, which changes its weight"
    if module.sparse:
        return "its gradient is sparse"
    return "it scales its gradient by frequency" if module.scale_grad_by_freq else None


def _why_not_tensors(ids: Tensor, weight: Tensor) -> str | None:
    if ids.is_nested:
        return "there are no kernels for nested tensors"
    return why_subclass(ids, "input") or why_subclass(weight, "weight") or why_no_kernels(weight)


def _uses(weight: Tensor) -> list[Use]:
    return [Use("embedding.fwd", {}), Use("embedding.bwd", {"dtype": FLOATS[weight.dtype]})]
