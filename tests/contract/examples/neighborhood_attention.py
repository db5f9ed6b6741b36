from contract.cases import Example


def heads(t):
    """The tokens are the batch, which is the dimension that the contract varies."""
    return {name: t.rows(2, 11, 24) for name in "qkv"} | {"window": 5, "dilation": 2}


EXAMPLES = [Example("neighborhood_attention", heads, tolerance=2**-9, differentiable=True)]
