import collections
from functools import partial

import pytest
import torch

from cake_jit.nn import gating, layers, linear, loss, stacks
from cake_jit.ops import eager


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes a second thread only spins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def true_fp32(monkeypatch):
    """cuDNN would round the convolutions of vision models to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def count_calls(monkeypatch, **users):
    """So that no fallback passes for an op. `users` gives the module that calls each."""
    counts = collections.Counter()

    def counted(op, *args, **kwargs):
        counts[op.__name__] += 1
        return op(*args, **kwargs)

    for name, user in users.items():
        monkeypatch.setattr(user, name, partial(counted, getattr(user, name)))
    return counts


def count_launches(monkeypatch, counted_as):
    counts, load = collections.Counter(), eager.load

    def load_and_count(form, *args, **keywords):
        binding = load(form, *args, **keywords)
        return lambda *given: (counts.update(counted_as(form)), binding(*given))

    monkeypatch.setattr(eager, "load", load_and_count)
    monkeypatch.setattr(eager, "_plans", {})
    return counts


@pytest.fixture
def ops(monkeypatch):
    return count_calls(monkeypatch, gated_mlp=layers, gated_act=gating, moe_experts=stacks)


@pytest.fixture
def launches(monkeypatch):
    """By form, of the ops of one launch."""
    return count_launches(monkeypatch, lambda form: {form: 1})


@pytest.fixture
def norms(monkeypatch):
    """Forward passes of a norm, whatever they are joined to."""

    def norms_in(form):
        if form == "rope.norm_fwd":
            return {"rms_norm": 2}
        is_norm = form.startswith("rms_norm.") and form.endswith("fwd")
        return {"layer_norm" if "layer" in form else "rms_norm": 1} if is_norm else {}

    return count_launches(monkeypatch, norms_in)


@pytest.fixture
def losses(monkeypatch):
    return count_calls(monkeypatch, cross_entropy=loss, linear_cross_entropy=loss)


@pytest.fixture
def products(monkeypatch):
    return count_calls(monkeypatch, reproducible_linear=linear)
