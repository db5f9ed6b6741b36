import torch
from contract.cases import Example
from contract.examples import gated_mlp
from fp8_weights import ONE_GEMM, TWO_GEMMS, pair_of


def linear(t):
    weight = pair_of(t.weight(136, 144, spread=1 / 12))
    return {"x": t.rows(144), "weight": weight, "bias": t.weight(136)}


def mlp(t):
    return {
        name: pair_of(each) if name.endswith("weight") else each
        for name, each in gated_mlp.apart(t).items()
    }


def experts(t):
    return {
        "x": t.rows(64),
        "gate_up_weight": pair_of(t.weight(5, 256, 64, spread=1 / 8)),
        "down_weight": pair_of(t.weight(5, 64, 128, spread=1 / 8)),
        "ids": t.ids(5, 3),
        "weights": t.rows(3, dtype=torch.float32),
    }


EXAMPLES = [
    Example("fp8_linear", linear, ONE_GEMM, differentiable=True),
    Example("gated_mlp", mlp, TWO_GEMMS, differentiable=True),
    Example("moe_experts", experts, TWO_GEMMS, differentiable=True),
]
