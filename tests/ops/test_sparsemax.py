"""Sparsemax, against a sort in float64."""

import math

import pytest
import torch
from support import relative_error

import cake_jit
from cake_jit import reference
from cake_jit.ops.workload import gradients_in_float64, normals


def assert_near_float64(x, dim=-1, tolerance=1e-5):
    x = x.detach().requires_grad_()
    upstream = normals(x.device, x.dtype)(2, *x.shape)[1]
    result = cake_jit.sparsemax(x, dim)
    assert result.dtype == x.dtype
    assert relative_error(result, reference.sparsemax(x.double(), dim)) <= tolerance
    (exact,) = gradients_in_float64(lambda x: reference.sparsemax(x, dim), [x], [upstream])
    (gradient,) = torch.autograd.grad(result, x, upstream)
    assert (gradient - exact).norm() <= tolerance * exact.norm()


def rows_of_every_spread(width, device):
    """Neighbouring rows take different numbers of steps."""
    spreads = torch.tensor([1, 1e-5, 30, 1e-2, 0, 0.2], device=device)[:, None]
    return normals(device, torch.float32)(6, width) * spreads


def test_known_values(device):
    x = torch.tensor([[0.5, 0, -1, 0.25], [3, 3, 3, 3], [9, 0, 8, 1]], device=device)
    expected = torch.tensor([[7, 1, 0, 4], [3, 3, 3, 3], [12, 0, 0, 0]], device=device) / 12
    for function in cake_jit.sparsemax, reference.sparsemax:
        torch.testing.assert_close(function(x), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [1, 7, 8, 129, 1000, 4096, 8200, 32768])
def test_any_width_and_any_size_of_support(width, device):
    assert_near_float64(rows_of_every_spread(width, device))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [50257, 131072, 600001])
def test_rows_in_large_clusters(width):
    assert_near_float64(rows_of_every_spread(width, torch.device("cuda")))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_with_their_ties(dtype, device):
    for width in 40, 1001, 32768:
        x = normals(device, dtype)(5, width)
        result, exact = cake_jit.sparsemax(x), reference.sparsemax(x.double())
        assert relative_error(result, exact) <= torch.finfo(dtype).eps / 2


def test_a_large_offset(device):
    x = normals(device, torch.float32)(9, 300) + 30000
    assert relative_error(cake_jit.sparsemax(x), reference.sparsemax(x.double())) <= 1e-6


def test_small_probabilities_beside_a_large_one(device):
    x = torch.full((1, 30001), -0.875, device=device)
    x[0, 5] = 0
    exact = reference.sparsemax(x.double()).float()
    torch.testing.assert_close(cake_jit.sparsemax(x), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("power", [0.1, 1, 8])
def test_rows_that_take_many_steps(power, device):
    assert_near_float64(-(torch.linspace(0, 1, 20000, device=device)[None] ** power))


@pytest.mark.parametrize("width", [16, 1001, 70000])
def test_special_values(width, device):
    x = normals(device, torch.float32)(5, width)
    x[0, 1::2] = x[2] = -math.inf
    x[3, -1], x[4, 0] = math.nan, math.inf
    assert_near_float64(x[:2])
    result = cake_jit.sparsemax(x.requires_grad_())
    for each in result, *torch.autograd.grad(result, x, torch.ones_like(x)):
        assert each[:2].isfinite().all()
        assert each[2:].isnan().all()


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_dimension_of_a_view(dim, device):
    assert_near_float64(normals(device, torch.float32)(5, 12, 9)[..., 1:], dim)


def test_a_wrong_dimension_is_refused():
    with pytest.raises(ValueError, match="dim must be from -2 to 1, got 2"):
        cake_jit.sparsemax(torch.zeros(3, 4), 2)
