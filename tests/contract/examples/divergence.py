from contract.cases import Example


def from_logits(t):
    return {"student": t.rows(101), "teacher": t.rows(101), "mask": t.ids(4), "temperature": 2.0}


def from_hidden(reduction):
    def arguments(t):
        return {
            "student_hidden": t.rows(16),
            "student_weight": t.weight(104, 16, spread=1 / 4),
            "teacher_hidden": t.rows(24),
            "teacher_weight": t.weight(104, 24, spread=1 / 4),
            "student_bias": t.weight(104),
            "teacher_bias": t.weight(104),
            "reduction": reduction,
            "return_entropy": False,
        }

    return arguments


TEACHER = ("teacher", "teacher_hidden", "teacher_weight", "teacher_bias")
EXAMPLES = [
    Example("divergence", from_logits, 1e-5, differentiable=True, constants=TEACHER),
    Example("divergence", lambda t: from_logits(t) | {"reduction": "sum"}, 1e-5, True, TEACHER),
    # The logits are rounded to BF16, and the reference's are not.
    *(
        Example("linear_divergence", from_hidden(each), 2**-8, True, TEACHER)
        for each in ("none", "sum")
    ),
]
