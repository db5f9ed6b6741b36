"""The losses on a head whose GEMMs skip the ignored tokens.

On the CPU, PyTorch stands in for those kernels, so that the order of the rows is tested there too.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

import cake_jit
from cake_jit.families.cross_entropy import linear
from cake_jit.families.cross_entropy.call import Settings
from cake_jit.families.cross_entropy.from_epilogue import try_stats
from cake_jit.families.cross_entropy.kernels import Kernels
from cake_jit.families.divergence import linear as divergence
from cake_jit.families.head_gemm import head
from cake_jit.families.log_probs import slices
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.devices import target_of

TOKENS, CLASSES = 150, 1032
EXTRAS = ("entropy", "predicted", "mean_logits", "log_sum_sq_probs")


def logits(hidden, weight, counted, first, bias, out):
    live = max(int(counted) - first, 0)
    out.fill_(torch.nan)[:live] = F.linear(hidden[:live], weight, bias)


def partials(hidden, weight, counted, first, bias, target, start, *transform_and_out):
    *transform, out = transform_and_out
    for part, tile in enumerate(F.linear(hidden, weight, bias).split(head.PARTIAL_CLASSES, 1)):
        options = {"dtype": FLOATS[tile.dtype], "capped": transform[1] is not None}
        stats = cake_jit.load("log_probs.stats", tile.device, tile.shape[1], **options)
        stats(target, -100, start + part * head.PARTIAL_CLASSES, *transform, tile, out[part])


def hidden_grad(gradient, weight, counted, first, tokens, out):
    live = max(int(counted) - first, 0)
    out[tokens[:live]] += gradient[:live].float() @ weight.float()


def weight_grad(gradient, hidden, counted, first, factor, adds, out):
    total = gradient.float().T @ hidden.float()
    out.copy_(out + total if adds else total if factor is None else total * factor)


@pytest.fixture
def skipping(device, monkeypatch):
    """A context in which a head of any size skips. It yields the forms that ran."""
    if device.type == "cuda" and target_of(device).arch != "sm_90a":
        pytest.skip("needs Hopper")
    monkeypatch.setattr(linear, "CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(linear, "CHUNK_TOKENS", 1)
    monkeypatch.setattr(slices, "SLICE_BYTES", 1 << 17)
    monkeypatch.setattr(divergence, "CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(divergence, "CHUNK_HIDDEN", 1)
    find, ran = head._find, set()

    def noted(form, device, dtype, tokens, width, **options):
        on_gpu = device.type == "cuda"
        kernel = find(form, device, dtype, 8192, 4096, **options) if on_gpu else globals().get(form)
        return kernel and (lambda *arguments: (ran.add(form), kernel(*arguments)))

    def gemms(*sizes):
        if sizes[1] == torch.float32:
            return None
        return head._Gemms(*(noted(form, *sizes[:4]) for form in head._Gemms._fields))

    @contextlib.contextmanager
    def context():
        with mock.patch.multiple(head, _find=noted, _find_gemms=gemms):
            yield ran

    return context


def problem(device, width, ignored, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = [(3, TOKENS // 3, width), (CLASSES, width), (CLASSES,)]
    tensors = [(torch.randn(each, device=device) * width**-0.25).to(dtype) for each in shapes]
    target = torch.randint(CLASSES, shapes[0][:2], device=device)
    return tensors, target.masked_fill(torch.rand(target.shape, device=device) < ignored, -100)


def with_gradients(function, tensors, dtype=None):
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in tensors]
    result = function(*leaves)
    upstream = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return [result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]


def assert_as_close_as_without(skipping, call, tensors):
    exact = with_gradients(call(cake_jit.reference), tensors, torch.float64)
    general = with_gradients(call(cake_jit), tensors)
    with skipping() as ran:
        found = with_gradients(call(cake_jit), tensors)
    assert ran >= {"logits", "hidden_grad", "weight_grad"}
    for ours, theirs, expected in zip(found, general, exact, strict=True):
        if expected.any():
            assert relative_error(ours, expected) <= 1.25 * relative_error(theirs, expected) + 1e-5
        else:
            assert not ours.any()


@pytest.mark.parametrize("ignored", [0, 0.7, 1])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("width", [40, 136, 640], ids=["sum kept", "logits kept", "nothing kept"])
def test_linear_cross_entropy(device, skipping, width, reduction, ignored):
    tensors, target = problem(device, width, ignored)

    def call(module):
        loss = module.linear_cross_entropy
        return lambda x, weight, bias: loss(x, weight, target, bias=bias, reduction=reduction)

    assert_as_close_as_without(skipping, call, tensors)


@pytest.mark.parametrize("ignored", [0, 0.7, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_linear_log_probs(device, skipping, dtype, ignored, recompute):
    tensors, target = problem(device, 136, ignored, dtype)
    keywords = {"extras": ["entropy"], "temperature": 0.7, "recompute": recompute}

    def call(module):
        stats = module.linear_log_probs
        return lambda x, w, bias: torch.stack(stats(x, w, target, bias=bias, **keywords)[:2])

    assert_as_close_as_without(skipping, call, tensors)


@pytest.mark.parametrize("ignored", [0.7, 1])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("teacher_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_linear_divergence(device, skipping, teacher_dtype, reduction, ignored):
    """An FP32 teacher takes PyTorch's GEMM, on rows in the student's order."""
    tensors, target = problem(device, 136, ignored)
    teacher = problem(device, 40, 0, teacher_dtype)[0][:2]
    keywords = {"mask": target >= 0, "reduction": reduction}

    def call(module):
        loss = module.linear_divergence
        return lambda x, w, bias: loss(x, w, *teacher, student_bias=bias, **keywords)

    assert_as_close_as_without(skipping, call, tensors)


@pytest.mark.parametrize(
    ("keywords", "form"),
    [
        ({}, "partials"),
        ({"logit_scale": 1.5, "z_loss": 0.1, "reduction": "none"}, "partials"),
        ({"logit_scale": 1.5, "softcap": 3.0}, "partials"),
        ({"label_smoothing": 0.1}, "logits"),
    ],
)
def test_cross_entropy_with_no_gradient_stores_no_logits(device, skipping, keywords, form):
    tensors, target = problem(device, 136, 0.3)
    hidden, weight, bias = ((each * 8).round() / 8 for each in tensors)
    expected = cake_jit.cross_entropy(F.linear(hidden, weight, bias), target, **keywords)
    with skipping() as ran:
        found = cake_jit.linear_cross_entropy(hidden, weight, target, bias=bias, **keywords)
    assert ran == {form}
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shard", [slice(0, 520), slice(520, CLASSES)], ids=str)
def test_the_epilogue_gives_a_shards_statistics(device, skipping, shard):
    tensors, target = problem(device, 136, 0)
    hidden, weight = ((each * 8).round() / 8 for each in (tensors[0], tensors[1][shard]))
    settings = Settings(-100, "mean", 0.0, 0.5, None, 0.0, "a group", shard.start)
    kernels = Kernels(settings, target, None)
    expected, found = kernels.new_stats(), kernels.new_stats()
    kernels.stats(F.linear(hidden, weight).flatten(0, 1), expected)
    with skipping():
        assert try_stats(head.Head(hidden, weight, None, target, -100), settings, found)
    torch.testing.assert_close(found[:-1, :3], expected[:-1, :3], rtol=1e-5, atol=1e-5)
    assert torch.equal(found[-1, :3].view(torch.int32), expected[-1, :3].view(torch.int32))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_epilogue_gives_what_stored_logits_do(device, skipping, softcap):
    """The factors have so few bits that no order of a sum changes a logit."""
    tensors, target = problem(device, 136, 0.3)
    hidden, weight, bias = ((each * 8).round() / 8 for each in tensors)
    keywords = {"extras": EXTRAS, "softcap": softcap, "logit_scale": 1.5}
    expected = cake_jit.token_log_probs(F.linear(hidden, weight, bias), target, **keywords)
    with skipping() as ran:
        found = cake_jit.linear_log_probs(hidden, weight, target, bias=bias, **keywords)
    assert ran == {"partials"}
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_graph_replays_with_other_tokens_ignored(device, skipping):
    (tensors, target), other = problem(device, 136, 0.9), problem(device, 136, 0.2)[1]

    def step():
        return with_gradients(lambda x, w: cake_jit.linear_cross_entropy(x, w, target), tensors[:2])

    with skipping():
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        target.copy_(other)
        graph.replay()
        assert all(map(torch.equal, captured, step()))
