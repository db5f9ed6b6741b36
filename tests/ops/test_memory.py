"""How much memory the ops take, of PyTorch's and of the stack."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from processes import forked

from cake_jit import add_rms_norm, linear_cross_entropy, rms_norm, rms_norm_quantize
from cake_jit.families.cross_entropy import linear


def peak_bytes(function, device):
    """The most that PyTorch holds during a second call, above what it held before."""
    function()
    if device.type == "cuda":
        # Autograd's thread holds the last backward's gradients until it is given another.
        torch.ones((), device=device, requires_grad=True).neg().backward()
        gc.collect(1)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("trains", ["hidden", "hidden weight", "hidden weight bias"])
def test_the_fused_loss_takes_no_more_than_the_plain(device, monkeypatch, dtype, reduction, trains):
    """Llama 3's head over 64, on both sides of each change of what is kept, in up to 5 chunks."""
    classes, width = (2004, 64) if device.type == "cpu" else (32004, 64)
    monkeypatch.setattr(linear, "CHUNK_BYTES", classes * width * dtype.itemsize)

    def plain(hidden, weight, target, bias, reduction):
        return F.cross_entropy(F.linear(hidden, weight, bias).float(), target, reduction=reduction)

    for tokens in (8 if "bias" in trains else 1, 9, 15, 16, 42, 43, 63, 64, 65, 127, 128, 300):
        shapes = {"hidden": (tokens, width), "weight": (classes, width), "bias": (classes,)}
        given = {k: torch.randn(v, dtype=dtype, device=device) for k, v in shapes.items()}
        leaves = [given[name].requires_grad_() for name in trains.split()]
        given |= {"target": torch.randint(classes, (tokens,), device=device)}
        given |= {"reduction": reduction} | ({} if "bias" in trains else {"bias": None})
        ours, theirs = (
            peak_bytes(lambda: torch.autograd.grad(f(**given).sum(), leaves), device)  # noqa: B023
            for f in (linear_cross_entropy, plain)
        )
        assert 0 < ours <= theirs, f"at {tokens} tokens"


def test_the_norms_do_not_copy_the_heads_of_qkv(device):
    qkv, other = (torch.randn(64, 6144, device=device).bfloat16() for _ in range(2))
    q, residual = (each[:, :4096].view(64, 32, 128) for each in (qkv, other))
    leaf, weight = q.detach().requires_grad_(), torch.ones_like(q[0, 0])
    for call, results in [
        (lambda: rms_norm(q, weight), 1),
        (lambda: add_rms_norm(q, residual, weight), 2),
        (lambda: rms_norm_quantize(q, weight), 0.5),
        (lambda: torch.autograd.grad(rms_norm(leaf, weight), leaf, residual), 2),
        (lambda: rms_norm(q, weight, out=q), 0),
        (lambda: add_rms_norm(q, residual, weight, inplace=True), 0),
    ]:
        assert peak_bytes(call, device) / q.nbytes == pytest.approx(results, abs=0.05)


@pytest.mark.slow
def test_cpu_kernels_run_on_a_stack_of_128_kib():
    """That is musl's default for a thread. FP32 and backward have the largest tiles."""
    forked("""
        import concurrent.futures, threading, torch, cake_jit

        x, target = torch.randn(130, 512), torch.arange(130)

        def calls():
            leaf = x.clone().requires_grad_()
            y = cake_jit.rms_norm(cake_jit.gated_act(leaf), x[0, :256])
            found = [*torch.autograd.grad(cake_jit.cross_entropy(y, target), leaf)]
            backward = cake_jit.gated_act_quantize_backward
            for keywords in [{"colwise": True}, {"format": "fp8_row"}]:
                found += backward(x, grad_output=x[:, :256], **keywords)
            found += cake_jit.rms_norm_quantize(x, None)
            found.append(cake_jit.reproducible_linear(x, x.bfloat16()))
            return [each.flatten().view(torch.uint8).tolist() for each in found]

        threading.stack_size(128 << 10)
        expected = calls()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(calls).result() == expected
    """)
