import torch
from contract.cases import Example


def halves(t):
    return {
        "x": t.rows(64),
        "gate_up_weight": t.weight(5, 96, 64, spread=1 / 8),
        "down_weight": t.weight(5, 64, 48, spread=1 / 8),
        "ids": t.ids(5, 3),
        "weights": t.rows(3, dtype=torch.float32),
        "match_eager": False,
    }


def as_in_gpt_oss(t):
    return halves(t) | {
        "gate_up_weight": t.weight(5, 64, 96, spread=1 / 8).mT,
        "down_weight": t.weight(5, 48, 64, spread=1 / 8).mT,
        "gate_up_bias": t.weight(5, 96),
        "down_bias": t.weight(5, 64),
        "interleaved": True,
    }


EXAMPLES = [
    Example("moe_experts", each, 2**-7, differentiable=True) for each in (halves, as_in_gpt_oss)
]
