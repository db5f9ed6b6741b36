import torch
from contract.cases import Example


def rows(t):
    return {"x": t.rows(3, 72, dtype=torch.float32)}


def causal(t):
    return {"x": t.rows(9, 24), "scale": 0.3, "causal": True}


def middle(t):
    return {"x": t.rows(5, 16, dtype=torch.float32), "dim": 1}


def scores(t):
    weights = {"weight": t.weight(4, 2, 3, 3), "bias": t.weight(4)}
    return {"scores": t.rows(4, 16, 16), **weights, "groups": 2, "sparse": False}


EXAMPLES = [
    Example("softmax", causal, 2**-8, differentiable=True),
    Example("log_softmax", middle, 1e-6, differentiable=True),
    Example("sparsemax", rows, 1e-6, differentiable=True),
    Example("multi_token_attention", scores, 2**-7, differentiable=True),
]
