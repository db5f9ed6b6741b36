import collections
from functools import partial

import pytest
import torch

from cake_jit.nn import gating, layers, linear, loss, normalizing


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


@pytest.fixture
def ops(monkeypatch):
    return count_calls(monkeypatch, gated_mlp=layers, gated_act=gating)


@pytest.fixture
def norms(monkeypatch):
    return count_calls(monkeypatch, rms_norm=normalizing)


@pytest.fixture
def losses(monkeypatch):
    return count_calls(monkeypatch, cross_entropy=loss, linear_cross_entropy=loss)


@pytest.fixture
def products(monkeypatch):
    return count_calls(monkeypatch, reproducible_linear=linear)
