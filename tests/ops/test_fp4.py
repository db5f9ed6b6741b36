"""MXFP4 and NVFP4, by the letter of docs/numerics.md and beside torchao."""

import importlib.util

import pytest
import torch
from support import SHIPPED, as_bytes, assert_same, bind_all, needs, normals, relative_error

from cake_jit import dequantize, gated_act_quantize, quantize, reference
from cake_jit.jit.program import Program

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4 = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])


def codes_of(packed):
    pairs = as_bytes(packed).cpu()
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


@FP4
def test_ties_go_to_the_even_code_and_their_neighbours_do_not(device, format):
    ties = (VALUES[:-1] + VALUES[1:]) / 2
    magnitudes = torch.cat([ties.nextafter(VALUES[0]), ties, ties.nextafter(VALUES[-1]), VALUES])
    expected = [*range(7), 0, 2, 2, 4, 4, 6, 6, *range(1, 8), *range(8)]
    x = torch.full((len(expected), 32), 6.0)  # so that every scale is 1
    x[:, 0], x[:, 1] = magnitudes, -magnitudes
    codes = codes_of(quantize(x.to(device), format=format).row_output)
    assert codes[:, 0].tolist() == expected
    assert (codes[:, 1] - 8).tolist() == expected


def test_known_scales(device):
    x = torch.zeros(7, 32, device=device)
    x[:, 0] = torch.tensor([6, 6.5, 0, 1e-30, 1e30, torch.inf, torch.nan])
    mx = quantize(x, format="mxfp4", scale_layout="linear")
    assert as_bytes(mx.row_scales)[:, 0].tolist() == [127, 128, 0, 25, 225, 255, 255]
    nv = quantize(x, format="nvfp4", scale_layout="linear", scale=x.new_tensor(2))
    scales = nv.row_scales.float().cpu()[:, 0]
    assert scales[:5].tolist() == [2, 2.25, 0, 0, 448]
    assert scales[5:].isnan().all()
    assert codes_of(mx.row_output)[:, 0].tolist() == [7, 5, 0, 7, 5, 7, 7]
    assert codes_of(nv.row_output)[:, 0].tolist() == [7, 7, 0, 7, 7, 7, 7]


@FP4
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_beside_many_maxima(device, format, dtype):
    """On a GPU, also with the instructions of sm_80."""
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(-1, 8)
    factors = torch.tensor([1, 1.3, 1.5, 2.9, 7, 23], device=device).view(-1, 1, 1)
    x = torch.cat([values.expand(6, -1, -1), (values * factors).to(dtype)], -1).view(-1, 128)
    scale = x.new_tensor(3.7, dtype=torch.float32) if format == "nvfp4" else None
    expected = reference.quantize(x, format=format, scale=scale)
    assert_same(q := quantize(x, format=format, scale=scale), expected)
    if device.type == "cuda":
        form = f"gated_act.{format}_quantize_row"
        options = {"dtype": "bf16" if dtype == torch.bfloat16 else "fp16"}
        program = Program(SHIPPED.family_of(form), form, "cuda", options, {"software_fp8": True})
        as_bytes(q.row_output).zero_()
        bind_all([program], device)[0](x, *[None] * 5, scale, *[None] * 9, *q, None)
        assert_same(q, expected)


@pytest.mark.parametrize(
    ("format", "colwise"), [("mxfp4", False), ("mxfp4", True), ("nvfp4", False)]
)
@pytest.mark.parametrize("layout", ["swizzled", "linear"])
def test_a_round_trip(device, format, colwise, layout):
    x = normals(3 * 64, 160, device)[1].view(3, 64, 160)
    keywords = {"format": format, "scale_layout": layout, "colwise": colwise}
    if format == "nvfp4":
        keywords["scale"] = torch.tensor([2688 / 5, 100, 1], device=device)
    counts = torch.full([3], 64, dtype=torch.int32, device=device)
    q = quantize(x, counts=counts, **keywords)
    assert q[colwise].dtype == torch.float4_e2m1fn_x2
    assert q[colwise].shape == ((3, 32, 160) if colwise else (3, 64, 80))
    assert 0.08 < relative_error(dequantize(*q[colwise::2], **keywords), x.double()) < 0.125


@FP4
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_with_and_without_buffers(device, format):
    def both(x, codes):
        q = gated_act_quantize(x, format=format, out=(codes, None, None, None))
        return q, dequantize(*gated_act_quantize(x, format=format)[::2], format=format)

    x = normals(37, 96, device)[0]
    buffers = [torch.empty(37, 48, dtype=torch.uint8, device=device) for _ in range(2)]
    q, values = torch.compile(both, fullgraph=True)(x, buffers[0])
    expected, expected_values = both(x, buffers[1])
    assert_same(q, expected)
    assert torch.equal(*buffers)
    assert torch.equal(values, expected_values)


def test_mxfp4_has_torchaos_bytes(device):
    needs(importlib.util.find_spec("torchao"), "torchao")
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    x = normals(256, 512, device)[1] * torch.logspace(-9, 9, 256, device=device)[:, None].bfloat16()
    q = quantize(x, format="mxfp4", scale_layout="linear")
    scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    assert torch.equal(as_bytes(q.row_scales), as_bytes(scales))
    assert torch.equal(as_bytes(q.row_output), as_bytes(codes))


def test_nvfp4_is_close_to_torchaos(device):
    """It orders the steps otherwise, which moves a few values across a tie."""
    needs(importlib.util.find_spec("torchao"), "torchao")
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    x = normals(256, 512, device)[1]
    scale = 2688 / x.float().abs().max()
    q = quantize(x, format="nvfp4", scale_layout="linear", scale=scale)
    scales, codes = nvfp4_quantize(x, per_tensor_scale=1 / scale)
    assert (as_bytes(q.row_scales) != as_bytes(scales)).float().mean() < 0.005
    assert (codes_of(q.row_output) != codes_of(codes)).float().mean() < 0.005
