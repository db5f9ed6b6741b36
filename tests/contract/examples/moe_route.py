from contract.cases import Example


def softmax(t):
    return {"logits": t.rows(24), "top_k": 3, "renormalize": True}


def in_groups(t):
    groups = {"groups": 4, "top_groups": 2, "bias": t.weight(24, spread=1 / 8).float()}
    return softmax(t) | groups | {"scoring": "sigmoid", "scale": 2.5}


EXAMPLES = [
    Example("moe_route", each, 1e-6, differentiable=True, constants=("bias",))
    for each in (softmax, in_groups)
]
