from contract.cases import Example


def from_logits(t):
    return {"logits": t.rows(101), "target": t.ids(101), "reduction": "none"}


def from_hidden(t):
    head = {"weight": t.weight(104, 16, spread=1 / 4), "bias": t.weight(104)}
    return {"hidden": t.rows(16), "target": t.ids(104), "reduction": "sum"} | head


EXAMPLES = [
    Example("cross_entropy", from_logits, 1e-5, differentiable=True),
    # The logits are rounded to BF16, and the reference's are not.
    Example("linear_cross_entropy", from_hidden, 2**-10, differentiable=True),
]
