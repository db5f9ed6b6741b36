"""`neighborhood_attention` and its gradients, beside dense attention in float64."""

import pytest
import torch
from support import assert_same_values, relative_error
from torch._dynamo.testing import CompileCounterWithBackend

from cake_jit import neighborhood_attention, reference
from cake_jit.families.neighborhood_attention.workloads import BENCHMARKS
from cake_jit.ops.workload import gradients_in_float64, normals


def draw(shape, device, dtype=torch.float32):
    """q, k, v and the result's gradient."""
    normal = normals(device, dtype)
    return [normal(*shape) for _ in range(4)]


def dense(q, k, v, window, dilation=1, scale=None):
    positions = torch.arange(q.shape[2], device=q.device)
    distance = (positions[:, None] - positions).abs()
    is_seen = (distance % dilation == 0) & (distance // dilation <= window // 2)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ v


def with_gradients(tensors, attend=neighborhood_attention, **settings):
    leaves = [each.detach().requires_grad_() for each in tensors[:3]]
    out = attend(*leaves, **settings)
    return [out.detach(), *torch.autograd.grad(out, leaves, tensors[3])]


def assert_rounded_once(tensors, **settings):
    """Within 1e-5 of float64, beyond what rounding to the dtype costs."""
    exact = with_gradients([each.double() for each in tensors], dense, **settings)
    found = with_gradients(tensors, **settings)
    for name, ours, theirs in zip(("out", "q", "k", "v"), found, exact, strict=True):
        assert ours.dtype == tensors[0].dtype
        rounding = relative_error(theirs.to(ours.dtype), theirs)
        assert relative_error(ours, theirs) <= rounding + 1e-5, name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [1, 5, 32, 64, 96, 128, 131, 256])
def test_every_head_size(width, dtype, device):
    for window in 7, 19:
        assert_rounded_once(draw((2, 3, 139, width), device, dtype), window=window)


@pytest.mark.parametrize("dilation", [1, 2, 5, 70])
@pytest.mark.parametrize("window", [3, 7, 9, 15, 17, 63, 1001, 2**62 + 1])
def test_every_window_and_dilation(window, dilation, device):
    for length in 71, 128, 263:
        assert_rounded_once(draw((2, 2, length, 64), device), window=window, dilation=dilation)


@pytest.mark.parametrize("length", [2, 3, 4, 8, 9])
def test_a_short_sequence(length, device):
    assert_rounded_once(draw((3, 2, length, 64), device), window=7)


@pytest.mark.parametrize(
    ("length", "window", "dilation"), [(20, 1, 1), (1, 7, 1), (20, 7, 20), (20, 7, 2**62)]
)
def test_a_query_that_sees_only_itself_gets_its_value(length, window, dilation, device):
    _, _, v, out_grad = tensors = draw((2, 2, length, 64), device)
    out, q_grad, k_grad, v_grad = with_gradients(tensors, window=window, dilation=dilation)
    assert torch.equal(out, v)
    assert torch.equal(v_grad, out_grad)
    assert not q_grad.any()
    assert not k_grad.any()


@pytest.mark.parametrize("scale", [-0.3, 1])
def test_a_scale(scale, device):
    assert_rounded_once(draw((1, 2, 90, 64), device), window=11, scale=scale)


@pytest.mark.parametrize("window", [7, 33])
def test_scores_beyond_the_range_of_exp(window, device):
    """The inputs are integers, so that the scores are exact."""
    q, k, v, out_grad = draw((1, 2, 90, 64), device)
    q, k = q.round(), k.round()
    k[..., 0], q[:, 0, :, 0], q[:, 1, :, 0] = 100, 100, -100
    tensors, settings = [q, k, v, out_grad], {"window": window, "scale": 0.125}
    exact = with_gradients([each.double() for each in tensors], dense, **settings)
    out, _, k_grad, v_grad = with_gradients(tensors, **settings)
    for ours, theirs in (out, exact[0]), (k_grad, exact[2]), (v_grad, exact[3]):
        assert relative_error(ours, theirs) <= 1e-5


@pytest.mark.parametrize("window", [5, 21])
def test_a_nan_reaches_only_the_queries_that_see_it(window, device):
    q, k, v, _ = draw((1, 2, 150, 64), device)
    k[0, 0, 0], v[0, 1, 75] = torch.nan, torch.nan
    is_nan = neighborhood_attention(q, k, v, window=window, dilation=2).isnan().any(-1)[0]
    assert is_nan[0].nonzero().flatten().tolist() == list(range(0, window, 2))
    assert is_nan[1].nonzero().flatten().tolist() == list(range(76 - window, 75 + window, 2))


def test_slices_of_a_projection_are_read_in_place(device, monkeypatch):
    *_, qkv, out_grad = draw((2, 100, 3, 4, 64), device, torch.bfloat16)
    views = [each.transpose(1, 2) for each in (*qkv.unbind(2), out_grad[:, :, 0])]
    expected = with_gradients([each.contiguous() for each in views], window=7)
    monkeypatch.setattr("cake_jit.ops.views.as_rows", lambda _: pytest.fail("it made a copy"))
    for ours, theirs in zip(with_gradients(views, window=7), expected, strict=True):
        assert_same_values(ours, theirs)
        assert ours.transpose(1, 2).is_contiguous()
        assert theirs.is_contiguous()


def test_one_compiled_graph_serves_every_length(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(neighborhood_attention, fullgraph=True, backend=counter)
    for length in 30, 101:
        tensors = [each.transpose(1, 2) for each in draw((2, length, 3, 64), device)]

        def attend(*qkv, **settings):
            for each in qkv:
                torch._dynamo.mark_dynamic(each, 2)
            return compiled(*qkv, **settings)

        found, expected = (
            with_gradients(tensors, each, window=5, dilation=3)
            for each in (attend, neighborhood_attention)
        )
        assert all(map(torch.equal, found, expected))
        assert found[0].stride() == expected[0].stride()
    assert counter.frame_count == 1


@pytest.mark.parametrize("peer", ["eager", "torch.compile"])
def test_the_benchmarks_peers_compute_the_same(peer):
    (benchmark,), (q, k, v, _) = BENCHMARKS, draw((1, 2, 40, 16), "cpu")
    with torch.compiler.set_stance("force_eager"):
        found = benchmark.peers[peer](q, k, v)
    assert relative_error(found, dense(q, k, v, **benchmark.options).double()) <= 1e-5


def test_keys_and_values_may_be_expanded_over_the_heads(device):
    q, k, v, out_grad = draw((2, 3, 50, 64), device)
    assert_rounded_once([q, k[:, :1].expand_as(q), v[:, :1].expand_as(q), out_grad], window=7)


def test_a_length_whose_square_would_not_fit_in_memory(device):
    tensors = draw((1, 1, 2**18, 4), device)
    settings = {"window": 3, "dilation": 1000}
    exact = gradients_in_float64(
        lambda *qkv: reference.neighborhood_attention(*qkv, **settings), tensors[:3], tensors[3:]
    )
    for ours, theirs in zip(with_gradients(tensors, **settings)[1:], exact, strict=True):
        assert relative_error(ours, theirs) <= 1e-5


@pytest.mark.parametrize("window", [7, 21])
def test_every_run_gives_the_same_bits(window, device):
    tensors = draw((2, 4, 700, 64), device)
    first, second = (with_gradients(tensors, window=window) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("shape", [(0, 2, 9, 8), (2, 0, 9, 8), (2, 2, 0, 8)])
def test_empty_input(shape, device):
    for each in with_gradients(draw(shape, device), window=3, dilation=2):
        assert each.shape == shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window": 4}, ValueError, "window must be odd"),
        ({"window": -3}, ValueError, "window must be from 1"),
        ({"window": 3.0}, TypeError, "window must be an integer"),
        ({"window": True}, TypeError, "window must be an integer"),
        ({"dilation": 0}, ValueError, "dilation must be from 1"),
        ({"dilation": None}, TypeError, "dilation must be an integer"),
        ({"scale": float("nan")}, ValueError, "scale must be a number from"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"q": torch.zeros(2, 9, 8)}, ValueError, r"q must have shape \[batch, heads, length"),
        (
            {"q": torch.zeros(1, 2, 9, 257)},
            ValueError,
            "q must have a last dimension from 1 to 256",
        ),
        ({"k": torch.zeros(1, 2, 10, 8)}, ValueError, r"k must have shape \[1, 2, 9, 8\]"),
        ({"v": torch.zeros(1, 2, 9, 8).half()}, TypeError, "v must have dtype float32"),
    ],
)
def test_a_bad_argument_is_refused_by_name(change, error, message):
    arguments = dict.fromkeys("qkv", torch.zeros(1, 2, 9, 8)) | {"window": 3}
    neighborhood_attention(**arguments)
    with pytest.raises(error, match=message):
        neighborhood_attention(**arguments | change)
