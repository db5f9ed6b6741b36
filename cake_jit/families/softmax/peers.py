"""How PyTorch, Liger and QuACK compute the family's ops, for the benchmarks."""

import functools
import math

import torch
from torch import Tensor

from cake_jit.families.softmax.reference import masked, sorted_sparsemax
from cake_jit.ops.benchmark import compiled, external
from cake_jit.ops.workload import Function

_LIGER = "liger_kernel.transformers.functional"


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _causal_softmax(x: Tensor) -> Tensor:
    return masked(x, True, -math.inf).softmax(-1)


def _log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


def _sparsemax(x: Tensor) -> Tensor:
    return sorted_sparsemax(x.float()).to(x.dtype)


def _multi_token(scores: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.conv2d(_causal_softmax(scores), weight, bias, padding="same").tril()


def _sparse_multi_token(scores: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    probabilities = _sparsemax(masked(scores, True, -math.inf))
    return torch.conv2d(probabilities, weight, bias, padding="same").tril()


def _liger_multi_token(scores: Tensor, weight: Tensor, bias: Tensor, sparse: bool) -> object:
    function = external(f"{_LIGER}:liger_multi_token_attention")
    return function(scores, weight, bias, padding=weight.shape[-1] // 2, sparse=sparse)


def _pytorch(function: Function) -> dict[str, Function]:
    return {"eager": function, "torch.compile": compiled(function)}


SOFTMAX = _pytorch(_softmax) | {
    "Liger": external(f"{_LIGER}:liger_softmax"),
    "QuACK": external("quack.softmax:softmax"),
}
CAUSAL_SOFTMAX = _pytorch(_causal_softmax)
LOG_SOFTMAX = _pytorch(_log_softmax)
SPARSEMAX = _pytorch(_sparsemax) | {"Liger": external(f"{_LIGER}:liger_sparsemax")}
MULTI_TOKEN = _pytorch(_multi_token) | {
    "Liger": functools.partial(_liger_multi_token, sparse=False)
}
SPARSE_MULTI_TOKEN = _pytorch(_sparse_multi_token) | {
    "Liger": functools.partial(_liger_multi_token, sparse=True)
}
