from contract.cases import Example


def apart(t):
    return {
        "x": t.rows(64),
        "gate_weight": t.weight(96, 64, spread=1 / 8),
        "up_weight": t.weight(96, 64, spread=1 / 8),
        "down_weight": t.weight(64, 96, spread=1 / 8),
        "match_eager": False,
    }


def merged(t):
    weights = {"gate_weight": t.weight(192, 64, spread=1 / 8), "up_weight": None}
    return apart(t) | weights | {"gate_bias": t.weight(192), "down_bias": t.weight(64)}


EXAMPLES = [Example("gated_mlp", each, 2**-8, differentiable=True) for each in (apart, merged)]
