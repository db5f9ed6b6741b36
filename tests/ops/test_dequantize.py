import pytest
import torch
from support import FWD_BOTH, as_bytes, normals

from cake_jit import dequantize, reference
from cake_jit.numerics.quantization import unswizzle


@pytest.mark.parametrize("shape", [(130, 96), (1, 32), (0, 32)])
def test_round_trip_is_within_half_a_step(device, shape):
    x, _ = normals(*shape, device)
    exact, q = reference.gated_act(x).float(), FWD_BOTH.call(x, None)
    for values in (
        dequantize(q.row_output, q.row_scales),
        dequantize(q.col_output, as_bytes(q.col_scales), colwise=True),
    ):
        assert (values.dtype, values.shape) == (torch.float32, exact.shape)
        # Three mantissa bits, or half a subnormal step at the largest scale that 16 can have.
        assert ((values - exact).abs() <= (exact.abs() / 16).clamp(min=2**-14)).all()


def test_known_bytes():
    codes = torch.tensor([[0x38, 0xFE, 0x01] + [0] * 29] * 3, dtype=torch.uint8)
    scales = torch.tensor([[128], [0], [255]], dtype=torch.uint8)
    values = dequantize(codes.view(torch.float8_e4m3fn), scales, scale_layout="linear")
    assert values[0, :3].tolist() == [2, -896, 2**-8]
    assert values[1, :3].tolist() == [2**-127, -448 * 2**-127, 2**-136]
    assert values[2].isnan().all()


def test_leading_dimensions_and_linear_scales():
    q = FWD_BOTH.call(normals(60, 64)[0].view(3, 20, 128), None)
    values = dequantize(q.row_output, q.row_scales)
    linear = unswizzle(as_bytes(q.row_scales)[None], 60, 2)[0]
    assert values.shape == (3, 20, 64)
    assert torch.equal(values, dequantize(q.row_output, linear, scale_layout="linear"))


def test_bad_arguments():
    q = FWD_BOTH.call(normals(128, 128)[0], None)
    with pytest.raises(ValueError, match="pass colwise=True"):
        dequantize(q.col_output, q.col_scales)
    with pytest.raises(ValueError, match=r"scales must have shape \[128, 4\]"):
        dequantize(q.row_output, q.row_scales[1:])
    with pytest.raises(TypeError, match="values must have dtype float8_e4m3fn"):
        dequantize(q.row_scales, q.row_scales)
    with pytest.raises(ValueError, match="unknown format 'mxfp6'"):
        dequantize(q.row_output, q.row_scales, format="mxfp6")
    with pytest.raises(ValueError, match="did you mean 'swizzled'"):
        dequantize(q.row_output, q.row_scales, scale_layout="swizzle")
