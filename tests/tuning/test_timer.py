import pytest
import torch

from cake_jit.tuning import timer


def test_calls_take_turns(device):
    order, x = [], torch.zeros(8, device=device)
    calls = [lambda name=name: (order.append(name), x.add_(1)) for name in "ab"]
    assert len(timer.time_calls(calls, device, rounds=3)) == 2
    assert "".join(order) == "ab" * 4  # the first round warms up


@pytest.mark.gpu
def test_each_call_gets_the_sum_of_its_own_kernels(monkeypatch):
    flush = f"elementwise<{timer._FLUSH_KERNEL}>", 70_000
    trace = [flush, ("a", 1000), ("b", 500), flush, ("c", 4000)]
    monkeypatch.setattr(timer, "_trace", lambda sequence, buffer: trace)
    timings = timer.time_calls([list, list], torch.device("cuda"), rounds=1)
    assert [timing.microseconds for timing in timings] == [1.5, 4.0]
