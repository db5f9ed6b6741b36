"""What the tests of the log-probabilities share."""

import torch
from support import relative_error

from cake_jit.families.log_probs.call import EXTRAS

SHAPED = {"temperature": 0.6, "logit_scale": 1.3, "softcap": 5.0, "ignore_index": 3}


def results(function, tensors, target, extras=EXTRAS, weights=(1, 1), **keywords):
    """Each field, and each tensor's gradient as "grad N".

    `weights` multiply the upstream gradients of `log_probs` and `entropy`. None leaves one out.
    """
    leaves = [each.detach().requires_grad_() for each in tensors]
    stats = function(*leaves, target, extras=extras, **keywords)
    ramp = torch.linspace(-1, 2, target.numel(), device=target.device).view(target.shape)
    terms = zip(stats, (ramp, ramp.cos()), weights, strict=False)
    loss = sum((each * row * k).sum() for each, row, k in terms if None not in (each, k))
    found = {name: each.detach() for name, each in stats._asdict().items() if each is not None}
    return found | {f"grad {i}": each for i, each in enumerate(torch.autograd.grad(loss, leaves))}


def assert_close(actual, exact, tolerance=1e-5, grad_tolerance=1e-5):
    assert actual.keys() == exact.keys()
    for name, each in actual.items():
        assert each.shape == exact[name].shape, name
        if name == "predicted":
            assert torch.equal(each, exact[name])
        else:
            limit = grad_tolerance if name.startswith("grad") else tolerance
            assert relative_error(each, exact[name]) <= limit, name
