import collections
from functools import partial

import pytest
import torch

from cake_jit.nn import gating, layers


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


@pytest.fixture
def ops(monkeypatch):
    """Counts the calls of `gated_mlp` and `gated_act`, so that no fallback passes for them."""
    counts = collections.Counter()

    def counted(op, *args, **kwargs):
        counts[op.__name__] += 1
        return op(*args, **kwargs)

    monkeypatch.setattr(layers, "gated_mlp", partial(counted, layers.gated_mlp))
    monkeypatch.setattr(gating, "gated_act", partial(counted, gating.gated_act))
    return counts
