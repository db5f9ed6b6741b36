"""Run by torchrun on four ranks: log-probabilities split over four and two, against the whole."""

import pytest
import torch
import torch.distributed as dist
from losses import problem
from token_stats import SHAPED, assert_close, results

from cake_jit import linear_log_probs, reference, token_log_probs


def check(group, widths):
    logits, target = problem("cpu", (12, sum(widths)), ignore_index=3)
    hidden, weight = torch.randn(12, 16), torch.randn(sum(widths), 16)
    start = sum(widths[: group.rank()])
    mine = slice(start, start + widths[group.rank()])
    split = SHAPED | {"group": group, "vocab_start": start if len(set(widths)) > 1 else None}

    exact = results(reference.token_log_probs, [logits.double()], target, **SHAPED)
    found = results(token_log_probs, [logits[:, mine]], target, **split)
    assert_same_shard(found.pop("grad 0"), exact.pop("grad 0")[:, mine])
    assert_close(found, exact)

    exact = results(reference.linear_log_probs, [hidden.double(), weight], target, **SHAPED)
    found = results(linear_log_probs, [hidden, weight[mine]], target, **split)
    assert_same_shard(found.pop("grad 1"), exact.pop("grad 1")[mine])
    assert_close(found, exact)


def assert_same_shard(actual, exact):
    """It may be empty."""
    assert actual.shape == exact.shape
    assert (actual - exact).norm() <= 1e-5 * exact.norm()


dist.init_process_group("gloo")
pair, _ = dist.new_subgroups(2)
check(pair, [40, 40])
check(pair, [1431, 7])
check(dist.group.WORLD, [9] * 4)
check(dist.group.WORLD, [100, 0, 33, 64])

shard, target = torch.randn(2, 5, requires_grad=True), torch.zeros(2, dtype=torch.int64)
keywords = {"group": pair, "extras": ["predicted"], "softcap": 5.0}
compiled = torch.compile(
    lambda t: token_log_probs(t, target, **keywords), fullgraph=True, backend="aot_eager"
)
assert torch.equal(compiled(shard).log_probs, token_log_probs(shard, target, **keywords).log_probs)
with pytest.raises(ValueError, match="vocab_start must be 5 on rank 1, got 6"):
    token_log_probs(torch.zeros(2, 5 + pair.rank()), target, **keywords)
with pytest.raises(ValueError, match="target must be from 0 to 9"):
    token_log_probs(shard, target + 10, **keywords)
dist.destroy_process_group()
print("agrees")
