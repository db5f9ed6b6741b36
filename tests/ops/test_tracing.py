"""The ops under torch.compile, torch.export, dispatch modes and the profiler."""

import pytest
import torch
from processes import python
from support import (
    BWD_BOTH,
    FWD_BOTH,
    FWD_COL,
    FWD_ROW,
    Guarded,
    as_bytes,
    assert_same,
    every_form,
    normals,
    over,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import cake_jit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def layout(q):
    return [(t.shape, t.dtype, t.stride(), t.device) for t in q]


@every_form
def test_the_fake_has_the_real_layout_and_builds_nothing(form, device, empty_cache):
    x, grad = normals(130, 96, device)
    expected = layout(form.expected(x, grad))
    with FakeTensorMode() as mode:
        assert layout(form.call(mode.from_tensor(x), mode.from_tensor(grad))) == expected
    meta = form.call(x.to("meta"), grad.to("meta"))
    assert [each[:3] for each in layout(meta)] == [each[:3] for each in expected]
    assert not empty_cache.exists()


@over(FWD_ROW, FWD_COL, BWD_BOTH)
def test_one_graph_serves_every_batch_size(form, device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        lambda x, grad: form.call(x * 2, grad), fullgraph=True, backend=counter
    )
    for rows in (5, 128, 129, 9000):
        x, grad = normals(rows, 128, device)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(grad, 0)
        q, expected = compiled(x.requires_grad_(), grad), form.expected(x * 2, grad)
        assert_same(q, expected)
        assert layout(q) == layout(expected)
    assert counter.frame_count == 1


@over(FWD_ROW, BWD_BOTH)
@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("allocated", [(), (0, 3), (2,)])
def test_out_under_inductor(form, device, v2, allocated):
    x, grad = normals(130, 96, device)
    x = torch.nn.functional.pad(x, (0, 8))[:, :192]
    expected = form.expected(x, grad)
    given = Guarded([*expected[:2], *map(as_bytes, expected[2:])]).out
    out = [None if i in allocated else buffer for i, buffer in enumerate(given)]
    with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
        q = torch.compile(lambda x, grad, out: form.call(x, grad, out=out), fullgraph=True)(
            x, grad, out
        )
    assert_same(q, expected)
    assert_same([b if a is None else a for a, b in zip(out, q, strict=True)], expected)
    assert [t.stride() for t in q] == [t.stride() for t in expected]
    assert [q[i].dtype for i in allocated] == [expected[i].dtype for i in allocated]


def test_the_first_use_may_be_inside_torch_compile(device, tmp_path):
    python(
        f"""
        import torch, cake_jit

        @torch.compile(fullgraph=True, dynamic=True)
        def f(x):
            return cake_jit.silu_and_mul_mxfp8_quantize(x, colwise=True)

        x = torch.randn(70, 128, device="{device}").bfloat16()
        q = f(x)
        from cake_jit import reference
        for a, b in zip(q, reference.silu_and_mul_mxfp8_quantize(x, colwise=True)):
            assert torch.equal(a.view(torch.uint8), b.view(torch.uint8))
        """,
        env={"CAKE_JIT_CACHE_DIR": tmp_path},
    )


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return tuple(FWD_BOTH.call(x, None))

    rows = torch.export.Dim("rows", min=2)
    program = torch.export.export(Model(), normals(8, 64, device)[:1], dynamic_shapes=[{0: rows}])
    x, _ = normals(300, 64, device)
    assert_same(program.module()(x), FWD_BOTH.expected(x, None))


def test_modes_subclasses_and_the_profiler_see_the_op(device):
    x, _ = normals(8, 64, device)
    expected, seen = FWD_ROW.expected(x, None), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    with Watch():
        q = FWD_ROW.call(x, None)
    assert seen == ["cake_jit::silu_and_mul_mxfp8_quantize"]
    assert_same(q, expected)

    assert_same([t.b for t in FWD_ROW.call(TwoTensor(-x, x), None)], expected)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        FWD_ROW.call(x, None, out=q)
    assert "cake_jit::silu_and_mul_mxfp8_quantize_out" in [e.name for e in profile.events()]


def test_errors_come_at_trace_time():
    x = torch.empty(4, 64, dtype=torch.float32, device="meta")
    with pytest.raises(TypeError, match="gated_input must have dtype bfloat16"):
        cake_jit.silu_and_mul_mxfp8_quantize(x)
