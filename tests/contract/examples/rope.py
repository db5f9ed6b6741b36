import torch
from contract.cases import Example

ANGLES = ("cos", "sin")


def heads(t):
    angles = {name: t.rows(1, 16) for name in ANGLES}
    return {"q": t.rows(3, 48), "k": t.rows(2, 48), **angles, "interleaved": False}


def tables(t):
    angles = {name: t.weight(50, 24, dtype=torch.float32) for name in ANGLES}
    return heads(t) | angles | {"positions": t.ids(50), "interleaved": True}


def with_weights(t):
    return heads(t) | {"q_weight": t.weight(48), "k_weight": t.weight(48)}


EXAMPLES = [
    Example("rope", heads, differentiable=True, constants=ANGLES),
    Example("rope", tables, differentiable=True, constants=ANGLES),
    Example("norm_rope", with_weights, differentiable=True, constants=ANGLES),
]
