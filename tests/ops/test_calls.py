"""Shapes, views, `out=` and threads, as callers meet them."""

import threading

import pytest
import torch
from processes import python
from support import (
    BWD_BOTH,
    FWD_BOTH,
    FWD_COL,
    FWD_ROW,
    ROOT,
    Guarded,
    as_bytes,
    assert_same,
    every_form,
    normals,
    over,
)

import cake_jit
from cake_jit.ops.views import as_rows


@every_form
def test_layout(form, device):
    q = form.call(*normals(130, 96, device))
    n = 192 if form.backward else 96
    assert isinstance(q, cake_jit.Quantized)
    assert [t.dtype for t in q] == [torch.float8_e4m3fn] * 2 + [torch.float8_e8m0fnu] * 2
    assert {t.device for t in q} == {device}
    if form.rowwise:
        assert (q.row_output.shape, q.row_output.stride()) == ((130, n), (n, 1))
        assert q.row_scales.shape == (256, 8 if form.backward else 4)
    else:
        assert q.row_output.numel() == q.row_scales.numel() == 0
    if form.colwise:
        assert (q.col_output.shape, q.col_output.stride()) == ((130, n), (1, 130))
        assert q.col_scales.shape == ((256 if form.backward else 128) * 8,)
    else:
        assert q.col_output.numel() == q.col_scales.numel() == 0


@every_form
@pytest.mark.parametrize("shape", [(0, 64), (5, 0)])
def test_empty_input(form, device, shape):
    x, grad = normals(*shape, device)
    q = form.call(x, grad)
    assert_same(q, form.expected(x, grad))
    assert all(t.numel() == 0 for t in q)


@over(FWD_BOTH, BWD_BOTH)
def test_leading_dimensions_flatten(form, device):
    x, grad = normals(30, 64, device)
    flat, q = form.call(x, grad), form.call(x.view(2, 3, 5, -1), grad.view(2, 3, 5, -1))
    assert q.row_output.shape == (2, 3, 5, flat.row_output.shape[1])
    assert_same(q._replace(row_output=q.row_output.flatten(0, 2)), flat)


def after_one_element(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


def padded(t, before, after):
    return torch.nn.functional.pad(t, (before, after))[:, before : before + t.shape[1]]


IN_PLACE = {
    "every other row": lambda t: t[::2],
    "aligned columns": lambda t: padded(t, 8, 24),
    "odd stride": lambda t: padded(t, 3, 2),
    "one element in": after_one_element,
    "one row repeated": lambda t: t[:1].expand(t.shape),
    "last token": lambda t: t.view(4, 24, -1)[:, -1:],
}
COPIED = {
    "transposed": lambda t: t.t().contiguous().t(),
    "every other column": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "uneven rows": lambda t: t.view(4, 24, -1)[:, :5],
    "lazily negated": torch._neg_view,
    "permuted": lambda t: t.view(4, 24, -1).transpose(0, 1),
    "one value repeated": lambda t: t[:1, :1].expand(t.shape),
}


@over(FWD_ROW, FWD_BOTH, BWD_BOTH)
@pytest.mark.parametrize("name", [*IN_PLACE, *COPIED])
def test_views(form, device, name):
    x, grad = map((IN_PLACE | COPIED)[name], normals(96, 160, device))
    assert_same(form.call(x, grad), form.expected(x.contiguous(), grad.contiguous()))
    assert (as_rows(x) is x) == (name in IN_PLACE)


@every_form
def test_out_is_filled_and_returned(form, device):
    x, grad = normals(40, 64, device)
    expected = form.expected(x, grad)
    buffers = Guarded(expected)
    result = form.call(x, grad, out=buffers.out)
    assert all(a is b for a, b in zip(result, buffers.out, strict=True))
    buffers.assert_holds(expected)


def test_out_may_have_gaps_and_byte_scales(device):
    x, _ = normals(40, 64, device)
    expected = FWD_BOTH.expected(x, None)
    scales = torch.empty_like(as_bytes(expected.row_scales))
    result = FWD_BOTH.call(x, None, out=[None, None, scales, None])
    assert result.row_scales is scales
    assert result.col_scales.dtype == torch.float8_e8m0fnu
    assert_same(result, expected)


@over(FWD_ROW, FWD_COL, FWD_BOTH)
def test_autograd_sees_writes_to_out(form, device):
    x, _ = normals(32, 32, device)
    q = form.call(x, None)
    before = [t._version for t in q]
    form.call(x, None, out=q)
    assert [t._version > v for t, v in zip(q, before, strict=True)] == [t.numel() > 0 for t in q]


def test_inference_mode(device):
    x, _ = normals(3, 32, device)
    with torch.inference_mode():
        q = FWD_ROW.call(x, None)
        assert_same(FWD_ROW.call(x.clone(), None, out=q), FWD_ROW.expected(x, None))
    assert not any(t.is_inference() for t in FWD_ROW.call(x, None))


def test_use_in_an_autograd_function_leaves_a_shared_input_alone(device):
    class QuantizedSwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            q = cake_jit.silu_and_mul_mxfp8_quantize(x)
            return cake_jit.dequantize(q.row_output, q.row_scales).bfloat16()

        @staticmethod
        def backward(ctx, grad):
            q = cake_jit.silu_and_mul_mxfp8_quantize_backward(*ctx.saved_tensors, grad)
            return cake_jit.dequantize(q.row_output, q.row_scales).bfloat16()

    original, _ = normals(64, 64, device)
    x, exact = original.clone().requires_grad_(), original.double().requires_grad_()
    (x.square().sum() + QuantizedSwiGLU.apply(x).sum()).backward()
    (
        exact.square().sum() + (torch.nn.functional.silu(exact[:, :64]) * exact[:, 64:]).sum()
    ).backward()
    assert torch.equal(x, original)
    assert (x.grad - exact.grad).norm() < 2**-5 * exact.grad.norm()


def test_results_have_no_gradient(device):
    x = torch.nn.Parameter(normals(4, 32, device)[0])
    for q in (
        FWD_ROW.call(x, None),
        torch.ops.cake_jit.silu_and_mul_mxfp8_quantize(x, True, False),
    ):
        assert not any(t.requires_grad for t in q)
        assert_same(q, FWD_ROW.expected(x, None))


def test_threads_that_have_made_no_cuda_call(device):
    x, grad = normals(300, 256, device)
    expected = BWD_BOTH.expected(x, grad)
    buffers = [Guarded(expected) for _ in range(4)]
    threads = [
        threading.Thread(target=BWD_BOTH.call, args=(x, grad), kwargs={"out": each.out})
        for each in buffers
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for each in buffers:
        each.assert_holds(expected)


def test_the_cpu_ignores_flush_to_zero():
    x = torch.full((512, 256), 1e-20, dtype=torch.bfloat16)
    expected = FWD_BOTH.expected(x, None)
    assert as_bytes(expected.row_output).all()
    torch.set_flush_denormal(True)
    try:
        q = FWD_BOTH.call(x, None)
        assert (torch.tensor(1e-20) * 1e-20).item() == 0  # the caller's mode is back
    finally:
        torch.set_flush_denormal(False)
    assert_same(q, expected)


def test_the_cpu_uses_torchs_threads_and_survives_a_fork():
    python(
        """
        import os, signal, threading, torch
        from support import BWD_BOTH, FWD_ROW, assert_same, normals

        def threads_started_by_a_call(setting):
            def work():
                before = len(os.listdir("/proc/self/task"))
                FWD_ROW.call(x, None, out=q)
                started.append(len(os.listdir("/proc/self/task")) - before)
                done.wait()

            torch.set_num_threads(setting)
            count = len(started)
            threading.Thread(target=work).start()
            while len(started) == count:
                os.sched_yield()
            return started[-1]

        x, grad = normals(512, 512)
        q, expected = FWD_ROW.call(x, None), BWD_BOTH.expected(x, grad)
        started, done = [], threading.Event()
        counts = [threads_started_by_a_call(n) for n in (1, 5)]
        done.set()
        assert counts == [0, 4], counts

        FWD_ROW.call(x, None)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            assert_same(BWD_BOTH.call(x, grad), expected)
            assert torch.get_num_threads() == len(os.listdir("/proc/self/task")) == 5
            assert torch.ones(2**20).sum() == 2**20
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert_same(BWD_BOTH.call(x, grad), expected)
        """,
        cwd=ROOT / "tests",
    )
