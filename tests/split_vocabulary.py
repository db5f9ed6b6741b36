"""Run by torchrun on four ranks: the losses split over four and over two, against the whole."""

import pytest
import torch
import torch.distributed as dist

from cake_jit import cross_entropy, linear_cross_entropy, reference

OPTIONS = [{}, {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "reduction": "none"}]


def counted(function):
    """Its result, and how many collectives it made."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, sum(event.name.startswith("c10d::") for event in profile.events())


def assert_close(actual, exact):
    assert (actual - exact).norm() <= 1e-5 * exact.norm()


def check(group, widths, keywords):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 16, requires_grad=True) for rows in (12, sum(widths)))
    target = torch.randint(sum(widths), (12,)).index_fill(0, torch.tensor([5]), -100)
    logits = hidden @ weight.t()
    exact = reference.cross_entropy(logits, target, **keywords)
    gradients = torch.autograd.grad(exact.sum(), [logits, hidden, weight])

    start = sum(widths[: group.rank()])
    mine = slice(start, start + widths[group.rank()])
    keywords = keywords | {"group": group, "vocab_start": start if len(set(widths)) > 1 else None}
    for inplace in (False, True):
        shard = logits[:, mine].detach().clone().requires_grad_()
        loss, forward = counted(
            lambda s=shard, i=inplace: cross_entropy(s, target, inplace=i, **keywords)
        )
        assert (forward, counted(loss.sum().backward)[1]) == (1, 0)
        assert_close(loss, exact)
        assert_close(shard.grad, gradients[0][:, mine])

    loss = linear_cross_entropy(hidden, weight[mine], target, **keywords)
    loss.sum().backward()
    assert_close(loss, exact)
    assert_close(hidden.grad, gradients[1])
    assert_close(weight.grad[mine], gradients[2][mine])


dist.init_process_group("gloo")
pair, _ = dist.new_subgroups(2)
for keywords in OPTIONS:
    for group, widths in [
        (pair, [40, 40]),
        (pair, [431, 7]),
        (dist.group.WORLD, [9] * 4),
        (dist.group.WORLD, [100, 0, 33, 64]),
    ]:
        check(group, widths, keywords)
weighted = {"class_weights": torch.linspace(0, 2, 197), "label_smoothing": 0.1}
check(dist.group.WORLD, [100, 0, 33, 64], weighted)

shard, target = torch.randn(2, 5, requires_grad=True), torch.zeros(2, dtype=torch.int64)
compiled = torch.compile(
    lambda t: cross_entropy(t, target, group=pair), fullgraph=True, backend="aot_eager"
)
assert torch.equal(compiled(shard), cross_entropy(shard, target, group=pair))
with pytest.raises(ValueError, match="vocab_start must be 5 on rank 1, got 6"):
    cross_entropy(torch.zeros(2, 5 + pair.rank()), target, group=pair)
with pytest.raises(ValueError, match=r"class_weights must have shape \[10\]"):
    cross_entropy(shard, target, class_weights=torch.ones(11), group=pair)
dist.destroy_process_group()
print("agrees")
