from contract.cases import Example

EXTRAS = ("entropy", "predicted", "mean_logits", "log_sum_sq_probs")


def from_logits(t):
    return {"logits": t.rows(101), "target": t.ids(101), "extras": EXTRAS, "temperature": 0.7}


def from_hidden(t):
    head = {"weight": t.weight(104, 16, spread=1 / 4), "bias": t.weight(104)}
    return {"hidden": t.rows(16), "target": t.ids(104), "extras": ("entropy",)} | head


EXAMPLES = [
    Example("token_log_probs", from_logits, 1e-5, differentiable=True),
    # The logits are rounded to BF16, and the reference's are not.
    Example("linear_log_probs", from_hidden, 2**-8, differentiable=True),
]
