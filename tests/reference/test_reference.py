"""The reference against exact arithmetic, autograd and torchao."""

import importlib.util
from fractions import Fraction

import pytest
import torch
from support import BWD_BOTH, FWD_BOTH, as_bytes, needs, normals, over

from cake_jit import reference
from cake_jit.numerics import quantization
from cake_jit.numerics.arithmetic import fma


def test_values_and_gradients_agree_with_float64():
    x, grad = (t.float() for t in normals(64, 256))
    exact = x.double().requires_grad_()
    value = torch.nn.functional.silu(exact[:, :256]) * exact[:, 256:]
    value.backward(grad.double())
    assert (reference.gated_act(x) - value).norm() < 1e-6 * value.norm()
    assert (
        reference.gated_act_backward(x, grad_output=grad) - exact.grad
    ).norm() < 1e-6 * exact.grad.norm()


def test_fma_rounds_once():
    # a * b is a tie between two floats, and c is too small for float64 to notice.
    a, c = torch.tensor([1 + 2**-12] * 3), torch.tensor([2**-80, 0, -(2**-80)])
    assert fma(a, a, c).tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11, 1 + 2**-11]


def test_the_scale_of_every_amax_is_the_smallest_that_fits():
    amax = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    q = reference.quantize(amax[:, None].expand(-1, 32), scale_layout="linear")
    scales = as_bytes(q.row_scales)[:, 0]
    for value, byte in zip(amax.tolist(), scales.tolist(), strict=True):
        limit = 448 * Fraction(2) ** (byte - 127)
        assert value <= limit
        assert byte == 0 or value > limit / 2


def test_swizzle_follows_the_formula():
    rows, blocks = 200, 6
    scales = torch.arange(1, rows * blocks + 1).view(rows, blocks)
    expected = torch.zeros(256 * 8, dtype=torch.int64)
    for r in range(rows):
        for b in range(blocks):
            tile = r // 128 * 2 + b // 4
            expected[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + b % 4] = scales[r, b]
    assert torch.equal(quantization.swizzle(scales[None]).flatten(), expected)
    assert torch.equal(quantization.unswizzle(expected[None], rows, blocks)[0], scales)


@over(FWD_BOTH, BWD_BOTH)
@pytest.mark.parametrize("shape", [(256, 512), (160, 2880)])
def test_torchao_gives_the_kernels_bytes(form, device, shape):
    needs(importlib.util.find_spec("torchao"), "torchao")
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x, grad = normals(*shape, device)
    x[:, shape[1] :] *= torch.logspace(-20, 20, shape[0], base=2, device=device)[:, None]
    q = form.call(x, grad)
    values = (
        reference.gated_act_backward(x, grad_output=grad)
        if form.backward
        else reference.gated_act(x)
    )
    for matrix, codes, scales in [
        (values, q.row_output, q.row_scales),
        (values.t().contiguous(), q.col_output.t(), q.col_scales),
    ]:
        their_scales, their_codes = to_mx(
            matrix, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL
        )
        assert torch.equal(as_bytes(codes), as_bytes(their_codes))
        assert torch.equal(as_bytes(scales).flatten(), to_blocked(as_bytes(their_scales)).flatten())
