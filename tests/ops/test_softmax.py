"""Softmax and its logarithm, against float64."""

import math

import pytest
import torch
from support import relative_error

import cake_jit
from cake_jit import reference
from cake_jit.ops.workload import gradients_in_float64, normals

over_functions = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def assert_near_float64(name, x, tolerance=1e-5, **keywords):
    """A 16-bit gradient also has the error of the rounded result."""
    x = x.detach().requires_grad_()
    upstream = normals(x.device, x.dtype)(2, *x.shape)[1]
    result = getattr(cake_jit, name)(x, **keywords)
    (gradient,) = torch.autograd.grad(result, x, upstream)

    def exact(x):
        return getattr(reference, name)(x, **keywords)

    expected = exact(x.detach().double())
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    assert torch.equal(result.isneginf(), expected.isneginf())
    pairs = [(result.nan_to_num(math.nan, neginf=0), expected.nan_to_num(math.nan, neginf=0))]
    pairs += [(gradient, *gradients_in_float64(exact, [x], [upstream]))]
    for ours, theirs in pairs:
        assert (ours.double() - theirs).norm() <= tolerance * theirs.norm()


@over_functions
@pytest.mark.parametrize("width", [1, 7, 8, 129, 256, 1000, 4096, 8200, 50257])
def test_any_width(name, width, device):
    x = normals(device, torch.float32)(35 if width < 2000 else 3, width)
    assert_near_float64(name, 3 * x)


@pytest.mark.gpu
@over_functions
@pytest.mark.parametrize("width", [16384, 32768, 131072, 262144, 700001, 2**23])
def test_every_size_of_cluster_and_rows_that_none_can_keep(name, width):
    assert_near_float64(name, 3 * normals(torch.device("cuda"), torch.float32)(3, width))


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", torch.float16), ("log_softmax", torch.bfloat16)]
)
def test_16_bits(name, dtype, device):
    for shape in (37, 37), (24, 1024), (5, 9001), (3, 70000):
        x = normals(device, dtype)(*shape)
        assert_near_float64(name, 3 * x, 2 * torch.finfo(dtype).eps, causal=True)


@over_functions
@pytest.mark.parametrize("scale", [0.125, -1.7, 0])
def test_a_scale_beside_a_large_offset(name, scale, device):
    for width in 100, 101:
        x = normals(device, torch.float32)(9, width) + 10000
        assert_near_float64(name, x, scale=scale, causal=True)


@over_functions
@pytest.mark.parametrize("shape", [(2, 3, 64, 64), (3, 131, 131), (2, 1, 40), (2, 9, 40004)])
def test_masked_columns_change_nothing_and_get_nothing(name, shape, device):
    function, normal = getattr(cake_jit, name), normals(device, torch.float32)
    x, upstream = normal(*shape), normal(*shape)
    assert_near_float64(name, x, causal=True)

    found = []
    for fill in 0, math.nan:
        leaf = with_future(x, fill).requires_grad_()
        result = function(leaf, causal=True)
        found.append([result, *torch.autograd.grad(result, leaf, with_future(upstream, fill))])
    assert all(map(torch.equal, *found))
    assert torch.equal(found[1][1], with_future(found[1][1], 0))


def with_future(x, fill):
    queries, keys = x.shape[-2:]
    seen = torch.arange(keys) <= torch.arange(keys - queries, keys)[:, None]
    return x.where(seen.to(x.device), fill)


@over_functions
@pytest.mark.parametrize("width", [16, 1001, 70000])
def test_special_values_give_what_pytorch_does(name, width, device):
    x = normals(device, torch.float32)(7, width)
    x[0, :-1] = x[1] = -math.inf
    x[2, -1], x[3, 0] = math.nan, math.inf
    x[4] = x[5, 1::2] = torch.finfo(x.dtype).min
    expected = getattr(x.double(), name)(-1).float()
    torch.testing.assert_close(getattr(cake_jit, name)(x), expected, equal_nan=True)


@pytest.mark.parametrize("width", [16, 13])
def test_a_nan_stays_out_of_the_masked_columns(width, device):
    x = torch.full((width, width), math.nan, device=device)
    assert torch.equal(cake_jit.softmax(x, causal=True) == 0, torch.ones_like(x).triu(1).bool())


def test_a_confident_row_keeps_its_gradient(device):
    x = normals(device, torch.float32)(8, 512)
    x[:, 77] = 25
    assert_near_float64("softmax", x)


def test_a_log_probability_below_the_range_of_exp(device):
    x = torch.tensor([0.0, -1000.0], device=device)
    assert cake_jit.log_softmax(x).tolist() == [0, -1000]


@over_functions
@pytest.mark.parametrize("dim", [0, 1, -2, 2])
def test_any_dimension(name, dim, device):
    assert_near_float64(name, normals(device, torch.float32)(5, 12, 7), dim=dim)


@pytest.mark.parametrize("width", [64, 40000])
def test_strided_rows(width, device):
    x = normals(device, torch.float32)(6, width + 8)
    for view in x[::2, :width], x[:, 1 : width + 1], x[:, 3:], x[:1].expand(4, -1), x[:, ::2]:
        assert_near_float64("softmax", view)


def test_the_same_bits_on_every_run(device):
    x = normals(device, torch.bfloat16)(300 if device.type == "cuda" else 3, 131072)
    first = cake_jit.softmax(x)
    assert all(torch.equal(cake_jit.softmax(x), first) for _ in range(5))
    assert relative_error(first, x.double().softmax(-1)) < 2**-8


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 0)])
def test_nothing(shape, device):
    assert cake_jit.softmax(torch.empty(shape, device=device)).shape == shape


@pytest.mark.parametrize(
    ("shape", "keywords", "error", "message"),
    [
        ((3, 4), {"dim": 2}, ValueError, "dim must be from -2 to 1, got 2"),
        ((3, 4), {"dim": -3}, ValueError, "dim must be from -2 to 1, got -3"),
        ((3, 4), {"dim": -1.0}, TypeError, "dim must be an integer"),
        ((3, 4), {"dim": True}, TypeError, "dim must be an integer"),
        ((4, 4), {"dim": 0, "causal": True}, ValueError, "dim must be the last"),
        ((4,), {"causal": True}, ValueError, "x must have at least 2 dimensions"),
        ((5, 4), {"causal": True}, ValueError, "x must have no more queries than keys"),
        ((), {}, ValueError, "x must have at least 1 dimension"),
        ((3, 4), {"scale": math.inf}, ValueError, "scale must be a number from"),
        ((3, 4), {"scale": math.nan}, ValueError, "scale must be a number from"),
        ((3, 4), {"scale": "1"}, TypeError, "scale must be a number"),
    ],
)
def test_refusals(shape, keywords, error, message):
    with pytest.raises(error, match=message):
        cake_jit.softmax(torch.zeros(shape), **keywords)
