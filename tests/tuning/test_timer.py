from collections import Counter
from itertools import pairwise, permutations

import pytest
import torch

from cake_jit.tuning import timer


def test_calls_take_turns(device):
    order, x = [], torch.zeros(8, device=device)
    calls = [lambda name=name: (order.append(name), x.add_(1)) for name in "ab"]
    assert len(timer.time_calls(calls, device, rounds=3)) == 2
    assert "".join(order) == "ab" + "ab" + "ba" + "ba"  # the first round warms up


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_each_call_follows_each_other_equally_often(count):
    order = timer.balanced_order(count, 2 * count)
    rounds = [order[first : first + count] for first in range(0, len(order), count)]
    assert all(sorted(each) == list(range(count)) for each in rounds)
    pairs = Counter(pair for each in rounds for pair in pairwise(each))
    assert pairs == dict.fromkeys(permutations(range(count), 2), 2)


def test_each_call_gets_its_own_samples_in_any_order(monkeypatch):
    monkeypatch.setattr(timer, "_cpu_samples", lambda sequence: [call() for call in sequence])
    timings = timer.time_calls([lambda: 1.0, lambda: 2.0, lambda: 3.0], torch.device("cpu"), 4)
    assert timings == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.gpu
def test_each_call_gets_the_sum_of_its_own_kernels(monkeypatch):
    flush = f"elementwise<{timer._FLUSH_KERNEL}>", 70_000
    trace = [flush, flush, ("a", 1000), ("b", 500), flush, flush, ("c", 4000)]
    monkeypatch.setattr(timer, "_trace", lambda sequence, buffer: trace)
    timings = timer.time_calls([list, list], torch.device("cuda"), rounds=1)
    assert [timing.microseconds for timing in timings] == [1.5, 4.0]
