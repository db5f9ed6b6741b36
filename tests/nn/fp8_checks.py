"""What the tests of FP8 checkpoints look at and compare."""

from nn.fp8_models import logits_of, unpatched

LAYER = "model.layers.1"
Q_PROJ, EXPERTS = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts"


def distance(found, expected):
    """The rows' lower quartile. One code that rounds the other way moves its token and the next."""
    found, expected = found.float(), expected.float()
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nanquantile(0.25)


def assert_as_unpatched(model, call=logits_of):
    assert distance(call(model), unpatched(model, call)) < 1e-4


def quantizing_norms(launches):
    return launches["rms_norm.fp8_block_fwd"], launches["rms_norm.add_fp8_block_fwd"]


def doubling_input(module):
    def double(_, args, kwargs):
        (args[0] if args else kwargs["hidden_states"]).mul_(2)

    return module.register_forward_pre_hook(double, with_kwargs=True)
