"""The losses with the vocabulary split over a group."""

import sys

import pytest
import torch
from losses import EVERYTHING, far_from_zero, problem, results
from processes import run
from support import ROOT, Guarded, relative_error

from cake_jit import cross_entropy, load, reference


def test_the_shards_kernels(device):
    """What ranks would do, with a stack in the collective's place. One shard is all masked."""
    logits, target = problem(device, (9, 5000), ignore_index=3)
    logits[:, 4990:], target = -torch.inf, target.clamp(max=4989)
    starts, keywords = (
        [0, 1, 2001, 2001, 4990],
        {"logit_scale": 0.7, "z_loss": 0.01, "ignore_index": 3},
    )
    shards, stats = logits.tensor_split(starts[1:], 1), torch.empty(5, 10, 4, device=device)
    firsts = [(target, 3, start, 0.7, None, 0.0, 0.01) for start in starts]
    for first, shard, out in zip(firsts, shards, stats, strict=True):
        load("cross_entropy.stats", device, 0, dtype="fp32")(*first, shard, out)
    softmax, totals, loss = (torch.empty(shape, device=device) for shape in [(9, 2), (2,), ()])
    load("cross_entropy.finish", device, 0)(*firsts[0], stats, 0, "mean", softmax, totals, loss)
    gradients = [Guarded([shard.contiguous()]) for shard in shards]
    for first, shard, out in zip(firsts, shards, gradients, strict=True):
        load("cross_entropy.grad", device, 0, dtype="fp32")(
            *first, shard, softmax, totals, None, *out.out
        )
        out.assert_nothing_else_written()
    exact = results(reference.cross_entropy, [logits.double()], target, 1, **keywords)
    assert (
        max(map(relative_error, [loss, torch.cat([each.out[0] for each in gradients], 1)], exact))
        < 1e-5
    )


def test_smoothing_of_shards_far_from_zero(device):
    logits, target = far_from_zero(device, 1001)
    starts, stats = [0, 1, 1, 400, 500], torch.empty(5, 8, 4, device=device)
    firsts = [(target, -100, start, 1.0, None, 0.1, 0.0) for start in starts]
    for first, shard, out in zip(firsts, logits.tensor_split(starts[1:], 1), stats, strict=True):
        load("cross_entropy.stats", device, 0, dtype="fp32")(*first, shard, out)
    softmax, totals, loss = (torch.empty(shape, device=device) for shape in [(7, 2), (2,), (7,)])
    load("cross_entropy.finish", device, 0)(*firsts[0], stats, 0, "none", softmax, totals, loss)
    exact = reference.cross_entropy(logits, target, label_smoothing=0.1, reduction="none")
    torch.testing.assert_close(loss, exact.float(), rtol=1e-5, atol=0)


@pytest.mark.slow
def test_two_and_four_ranks_on_the_cpu():
    cross_entropy(*problem("cpu", (2, 2)))  # the ranks need not wait for the binding
    launch = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    result = run(
        *launch,
        "--nproc-per-node=4",
        ROOT / "tests/split_vocabulary.py",
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.stdout.count("agrees") == 4


@pytest.mark.gpu
def test_one_rank_under_nccl(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        logits, target = problem("cuda", (9, 5000), ignore_index=3)
        group = torch.distributed.group.WORLD
        ours = results(cross_entropy, [logits], target, group=group, **EVERYTHING)
        assert all(map(torch.equal, ours, results(cross_entropy, [logits], target, **EVERYTHING)))
        assert cross_entropy(logits, target, group=group, vocab_start=1, ignore_index=3).isnan()
    finally:
        torch.distributed.destroy_process_group()
