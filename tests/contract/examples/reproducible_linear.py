from contract.cases import Example

EXAMPLES = [
    Example(
        "reproducible_linear",
        lambda t: {"x": t.rows(72), "weight": t.weight(45, 72), "bias": t.weight(45)},
    )
]
