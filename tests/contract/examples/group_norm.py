from contract.cases import Example


def channels_first(t):
    return {"x": t.rows(12, 5, 8), "groups": 3, "weight": t.weight(12), "bias": t.weight(12)}


EXAMPLES = [Example("group_norm", channels_first, 2**-8, differentiable=True)]
