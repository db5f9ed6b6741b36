"""The ops under torch.compile, torch.export, dispatch modes and the profiler."""

import pytest
import torch
from calls import GPT_OSS
from processes import python
from support import (
    BWD_BOTH,
    FWD_BOTH,
    FWD_COL,
    FWD_ROW,
    Guarded,
    as_bytes,
    assert_same,
    assert_same_values,
    every_form,
    normals,
    over,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import cake_jit
from cake_jit import reference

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


@pytest.mark.slow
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


def test_mxfp8_is_read_back_in_the_graph_that_made_it(device):
    def round_trip(x):
        q = cake_jit.silu_and_mul_mxfp8_quantize(x)
        return cake_jit.dequantize(q.row_output, q.row_scales)

    x, _ = normals(130, 64, device)
    assert torch.equal(torch.compile(round_trip, fullgraph=True)(x), round_trip(x))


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


@pytest.mark.parametrize("apart", [False, True])
def test_gated_act_and_its_gradients_in_one_graph(device, apart):
    def model(x, weights):
        activation = cake_jit.Activation("gelu", limit=2, gate_scale=0.5)
        inputs = x.chunk(2, -1) if apart else [x]
        return cake_jit.gated_act(*inputs, activation=activation, row_weights=weights).mul_(2)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for rows in (5, 130):
        x, grad = normals(rows, 431, device)
        leaves = [x.requires_grad_(), torch.rand(rows, device=device, requires_grad=True)]
        for each in leaves:
            torch._dynamo.mark_dynamic(each, 0)
        results = [function(*leaves) for function in (compiled, model)]
        assert_same_values(*results)
        for pair in zip(*(torch.autograd.grad(r, leaves, grad) for r in results), strict=True):
            assert_same_values(*pair)
    assert counter.frame_count == 1


def test_gated_act_into_a_buffer_under_inductor(device):
    x, out = normals(9, 40, device)
    torch.compile(lambda: cake_jit.gated_act(x, out=out), fullgraph=True)()
    assert_same_values(out, reference.gated_act(x))


def test_every_format_in_one_graph(device):
    def model(x, grad, counts, scale, weights, weights_grad, module):
        gating = {"activation": GPT_OSS, "interleaved": True, "grad_output": grad}
        gating |= {"row_weights": weights, "row_weights_grad": weights_grad, "counts": counts}
        packed = {"format": "fp8_block", "scale_layout": "packed", "pow2_scales": True}
        aligned = {"format": "fp8_block", "scale_layout": "column_major_aligned", "colwise": True}
        return [
            module.quantize(x, scale_layout="linear", colwise=True),
            module.quantize(x, format="fp8_block_2d", amax_floor=1e-4),
            module.quantize(x, format="fp8_tensor", scale=scale),
            module.gated_act_quantize(x, format="fp8_row"),
            module.gated_act_quantize(x, **packed),
            module.gated_act_quantize_backward(x, **gating, **aligned),
        ]

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for rows in (131, 259):
        x, grad = (t.view(2, rows, -1) for t in normals(2 * rows, 640, device))
        counts = torch.tensor([rows, 7], dtype=torch.int32, device=device)
        weights, *buffers = (torch.rand(2, rows, device=device) for _ in range(3))
        for each in (x, grad, weights, buffers[0]):
            torch._dynamo.mark_dynamic(each, 1)
        inputs = (x, grad, counts, torch.tensor(0.1, device=device), weights)
        ours = compiled(*inputs, buffers[0], cake_jit)
        for q, expected in zip(ours, model(*inputs, buffers[1], reference), strict=True):
            assert_same(q, expected)
            assert layout(q) == layout(expected)
        assert torch.equal(*buffers)
    assert counter.frame_count == 1


@pytest.mark.parametrize("v2", [False, True])
def test_padded_strides_of_out_survive_inductor(device, v2):
    x, _ = normals(131, 384, device)
    keywords = {"format": "fp8_block", "scale_layout": "column_major_aligned"}
    expected = reference.gated_act_quantize(x, **keywords)
    buffers = Guarded(expected)

    def model():
        q = cake_jit.gated_act_quantize(x, out=buffers.out, **keywords)
        return cake_jit.dequantize(q.row_output, q.row_scales, **keywords)

    with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
        values = torch.compile(model, fullgraph=True)()
    buffers.assert_holds(expected)
    assert torch.equal(values, cake_jit.dequantize(*expected[::2], **keywords))


def test_the_op_of_gated_act_is_well_formed(device):
    x = normals(6, 24, device)[0].float().requires_grad_()
    weights = torch.rand(6, device=device, requires_grad=True)
    arguments = (x, None, weights, None, None, 1, "silu", 1.0, 1.0, None, 0.0, False, False)
    report = torch.library.opcheck(torch.ops.cake_jit.gated_act.default, arguments)
    assert set(report.values()) == {"SUCCESS"}
