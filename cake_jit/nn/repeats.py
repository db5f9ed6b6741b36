"""Runs a fused call as it was prepared for the last one of its kind, in this layer or another.

A layer's checks take more host time than its launches. All but those for hooks depend only on the
norms' anatomies and on the tensors' `kind_of`, so they are made once for each of those.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cake_jit.nn.norm_patch import Fitted, patch_of, runs_only_our_forward
from cake_jit.nn.normalizing import beside
from cake_jit.nn.plain import parameter, why_watched
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.ops.eager import kind_of, recall, remember

# It takes the call's tensors, and then each norm's weight and bias.
Prepared = Callable[..., Any]
# `prepare(site, fitted norms, tensors)` reports nothing, and gives None for all but the usual case.
Prepare = Callable[[Any, Sequence[Fitted], Sequence[Tensor]], Prepared | None]


def repeat(prepare: Prepare, site: object, norms: Sequence[Any], tensors: tuple[Any, ...]) -> Any:
    """None if the call has to go the long way. Each norm is of the tensor in its own place."""
    if is_dynamo_compiling() or why_watched():
        return None
    owners, given = [site], tensors
    for norm in norms:
        patch = patch_of(norm)
        if patch is None or not runs_only_our_forward(norm) or as_in_forward(norm, None):
            return None
        owners.append(anatomy := patch.anatomy)
        weight, bias = anatomy.weight, anatomy.bias
        given += weight and parameter(norm, weight), bias and parameter(norm, bias)
    kind = kind_of(given)
    if kind is None:
        return None
    key = (prepare, *map(id, owners), kind)
    # The entry holds the owners, so that nothing else can have their ids.
    prepared, _ = recall(key) or remember(key, (_prepared(prepare, site, norms, tensors), owners))
    return prepared and prepared(*given)


def _prepared(
    prepare: Prepare, site: object, norms: Sequence[nn.Module], tensors: Sequence[Tensor | None]
) -> Prepared | None:
    found = [x for x in tensors if x is not None]
    if len(found) < len(tensors):
        return None
    fitted = []
    for norm, x in zip(norms, found, strict=False):
        patch = patch_of(norm)
        each = patch and patch.fit(norm, x)
        if not (isinstance(each, Fitted) and each.normalizing.can_join):
            return None
        if any(beside(x, vector) is not vector for vector in (each.weight, each.bias)):
            return None
        fitted.append(each)
    try:
        return prepare(site, fitted, found)
    except (TypeError, ValueError):  # the long way knows what to do about it
        return None
