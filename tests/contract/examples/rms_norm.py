from contract.cases import Example


def plain(t):
    return {"x": t.rows(3, 128), "weight": t.weight(128), "round_before_weight": False}


def adding(t):
    return {"x": t.rows(256), "residual": t.rows(256), "weight": t.weight(256), "round_sum": True}


def biased(t):
    return {"x": t.rows(3, 128), "weight": t.weight(128), "bias": t.weight(128)}


def gated(t):
    return plain(t) | {"gate": t.rows(3, 128), "gate_first": True, "group_size": 32}


EXAMPLES = [
    Example("rms_norm", gated, differentiable=True),
    Example("layer_norm", biased, differentiable=True),
    Example("add_layer_norm", lambda t: adding(t) | {"bias": t.weight(256)}, differentiable=True),
    Example("rms_norm", plain, differentiable=True),
    Example("add_rms_norm", adding, differentiable=True),
    Example("rms_norm_quantize", plain),
    Example("rms_norm_quantize", lambda t: plain(t) | {"format": "nvfp4"}),
    Example("add_rms_norm_quantize", lambda t: adding(t) | {"format": "fp8_row"}),
]
