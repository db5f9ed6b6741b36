from contract.cases import Example


def lookup(t):
    return {"ids": t.ids(23, 3), "weight": t.weight(23, 40), "padding_idx": 2}


EXAMPLES = [Example("embedding", lookup, differentiable=True)]
