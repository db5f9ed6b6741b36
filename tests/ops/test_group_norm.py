"""`group_norm` against PyTorch's in float64. The contract suite has what all ops promise."""

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from cake_jit import group_norm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 2**-8, FP16: 2**-11, FP32: 1e-5}

over_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def laid_out(x, last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def problem(device, shape, dtype, last, vectors=None):
    """x, the weight, the bias and the result's gradient. Each channel has a mean of its own."""
    generator = torch.Generator(device).manual_seed(0)
    x, grad = torch.randn(2, *shape, device=device, generator=generator)
    weight, bias, means = torch.randn(3, shape[1], device=device, generator=generator)
    x += means.view(-1, *[1] * (len(shape) - 2))
    x, grad = (laid_out(each.to(dtype, copy=True), last) for each in (x, grad))
    return x, weight.to(vectors or dtype), bias.to(vectors or dtype), grad


def results(function, groups, x, weight, bias, grad):
    """The result, and then the gradients."""
    inputs = [
        each if each is None else each.detach().requires_grad_() for each in (x, weight, bias)
    ]
    y = function(inputs[0], groups, *inputs[1:])
    return [y, *torch.autograd.grad(y, [each for each in inputs if each is not None], grad)]


def float64(x, groups, weight, bias):
    by_channel = (-1, *[1] * (x.dim() - 2))
    y = F.group_norm(x, groups) * (1 if weight is None else weight.view(by_channel))
    return y if bias is None else y + bias.view(by_channel)


def assert_right(groups, *tensors):
    ours = results(group_norm, groups, *tensors)
    wide = [each if each is None else each.double().contiguous() for each in tensors]
    likes = [tensors[0], *(each for each in tensors[:3] if each is not None)]
    for i, exact in enumerate(results(float64, groups, *wide)):
        assert ours[i].dtype == likes[i].dtype, f"result {i}"
        assert relative_error(ours[i], exact) <= TOLERANCE[ours[i].dtype], f"result {i}"
    return ours


SHAPES = [
    ((3, 64, 16, 16), 32),
    ((5, 35, 7, 7), 5),
    ((2, 320, 40, 40), 32),
    ((2, 200, 24), 200),
    ((2, 1000, 3, 5, 8), 1),
    ((1, 560, 264), 8),
    ((1, 4, 70001), 2),
    ((70, 96), 6),
]


@over_layouts
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_values_and_gradients(dtype, last, device):
    for shape, groups in SHAPES:
        x, *rest = problem(device, shape, dtype, last)
        y, x_grad, *_ = assert_right(groups, x, *rest)
        for each in (y, x_grad):
            assert each.stride()[1:] == x.stride()[1:], shape


@pytest.mark.gpu
@over_layouts
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    "shape, groups",
    [
        ((16, 4096, 512), 1024),
        ((8, 320, 128, 128), 32),
        ((2, 512, 256, 256), 32),
        ((32, 1280, 16, 16), 32),
        ((2, 64, 768, 768), 2),  # no GPU's shared memory holds a group
        ((1, 6, 3001, 3001), 1),
    ],
    ids=str,
)
def test_large_inputs_are_right_and_repeat(shape, groups, dtype, last):
    tensors = problem("cuda", shape, dtype, last)
    first = assert_right(groups, *tensors)
    assert all(map(torch.equal, first, results(group_norm, groups, *tensors)))


@pytest.mark.gpu
@over_layouts
def test_parts_that_are_not_resident_together_give_the_same_bits(last, stream_of_two_sms):
    tensors = problem("cuda", (2, 32, 128, 128), BF16, last)
    expected = assert_right(2, *tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream_of_two_sms):
        assert all(map(torch.equal, results(group_norm, 2, *tensors), expected))


@over_layouts
@pytest.mark.parametrize("shape", [(3, 16, 10, 12), (2, 16, 200, 200)], ids=str)
def test_a_mean_near_1000(shape, last, device):
    x, *rest = problem(device, shape, FP32, last)
    assert_right(4, x + 1000, *rest)


@over_layouts
def test_corners_and_edges_far_from_the_rest(last, device):
    x, *rest = problem(device, (2, 8, 200, 200), FP32, last)
    x[0, :, 0, 0] = x[1, :, :, 0] = 3000
    assert_right(2, x, *rest)


@pytest.mark.parametrize("vectors", [BF16, FP32], ids=str)
@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_either_vector_may_be_absent_or_fp32(has_weight, has_bias, vectors, device):
    x, weight, bias, grad = problem(device, (3, 24, 40), BF16, False, vectors)
    assert_right(4, x, weight if has_weight else None, bias if has_bias else None, grad)


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_one_tensor_may_be_trained_alone(trained, device):
    *inputs, grad = problem(device, (3, 24, 40), FP32, False)
    expected = results(group_norm, 4, *inputs, grad)[1 + trained]
    inputs[trained].requires_grad_()
    group_norm(inputs[0], 4, *inputs[1:]).backward(grad)
    assert torch.equal(inputs[trained].grad, expected)


@over_layouts
def test_an_unaligned_x_and_a_gradient_in_the_other_layout(last, device):
    x, weight, bias, grad = problem(device, (3, 16, 8, 8), BF16, last)
    shifted = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
    assert_right(2, shifted, weight, bias, laid_out(grad.contiguous(), not last))


@over_layouts
def test_a_nan_stays_in_its_group(last, device):
    x, weight, bias, _ = problem(device, (2, 16, 200, 200), BF16, last)
    x[1, 5, 100, 7] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1, 4:8] = True
    assert torch.equal(group_norm(x, 4, weight, bias).isnan(), expected)


def test_a_constant_group_gives_the_bias(device):
    x, weight, bias, _ = problem(device, (2, 8, 33), FP32, False)
    y = group_norm(torch.full_like(x, 1000.1), 2, weight, bias)
    assert torch.equal(y, bias[:, None].expand_as(y))


def test_eps_is_added_to_the_variance(device):
    x = problem(device, (2, 8, 33), FP32, False)[0]
    assert relative_error(group_norm(x, 2, eps=3), F.group_norm(x.double(), 2, eps=3)) <= 1e-5


@pytest.mark.parametrize("shape", [(0, 8, 5), (3, 8, 0), (3, 0, 5)], ids=str)
def test_empty_inputs(shape, device):
    x, weight, bias = (torch.ones(size, device=device) for size in (shape, shape[1], shape[1]))
    y, x_grad, *vector_grads = results(group_norm, 2, x, weight, bias, x)
    assert y.shape == x_grad.shape == shape
    assert all(torch.equal(each, torch.zeros_like(weight)) for each in vector_grads)


def test_compiled_code_keeps_channels_last(device):
    tensors = problem(device, (3, 16, 5, 6), BF16, True)
    compiled = torch.compile(group_norm, fullgraph=True, backend="aot_eager")
    found = results(compiled, 4, *tensors)
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    assert all(map(torch.equal, found, results(group_norm, 4, *tensors)))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"groups": 5}, ValueError, "groups must be a divisor of the 12 channels, got 5"),
        ({"groups": 0}, ValueError, "groups must be a divisor"),
        ({"groups": -3}, ValueError, "groups must be a divisor"),
        ({"groups": 3.0}, TypeError, "groups must be an integer"),
        ({"groups": True}, TypeError, "groups must be an integer"),
        ({"x": torch.ones(12)}, ValueError, "x must have at least 2 dimensions"),
        ({"weight": torch.ones(3)}, ValueError, r"weight must have shape \[12\]"),
        ({"bias": torch.ones(12, 1)}, ValueError, r"bias must have shape \[12\]"),
        ({"bias": torch.ones(12, dtype=BF16)}, TypeError, "bias must have dtype float32"),
        ({"eps": -1}, ValueError, "eps must be a number from 0"),
    ],
)
def test_refusals(change, error, message):
    arguments = {"x": torch.ones(2, 12, 4, dtype=BF16), "groups": 3, "weight": torch.ones(12)}
    with pytest.raises(error, match=message):
        group_norm(**arguments | change)
