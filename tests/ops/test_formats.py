"""The quantizers' layouts and scales, by the letter of docs/numerics.md, and their consumers."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from calls import GPT_OSS
from support import Guarded, as_bits, as_bytes, assert_same, needs, normals, relative_error

from cake_jit import (
    dequantize,
    gated_act,
    gated_act_quantize,
    gated_act_quantize_backward,
    quantize,
    reference,
)
from cake_jit.formats import FORMATS

FP8 = {name: each for name, each in FORMATS.items() if each.codes == torch.float8_e4m3fn}
EVERY_LAYOUT = [(name, layout) for name, each in FP8.items() for layout in each.layouts]


def keywords_for(format, layout, device):
    keywords = {"format": format, "scale_layout": layout, "colwise": FORMATS[format].has_colwise}
    if format == "fp8_tensor":
        return keywords | {"scale": torch.tensor(0.05, device=device)}
    return keywords | {"pow2_scales": layout == "packed"}


@pytest.mark.parametrize(
    ("format", "layout", "dtype", "row", "col"),
    [
        ("mxfp8", "linear", torch.float8_e8m0fnu, [(131, 21), (21, 1)], [(650, 5), (5, 1)]),
        ("fp8_block", None, torch.float32, [(131, 6), (1, 131)], [(650, 2), (1, 650)]),
        (
            "fp8_block",
            "column_major_aligned",
            torch.float32,
            [(131, 6), (1, 132)],
            [(650, 2), (1, 652)],
        ),
        ("fp8_block", "packed", torch.int32, [(131, 2), (1, 132)], [(650, 1), (1, 652)]),
        ("fp8_block", "linear", torch.float32, [(131, 6), (6, 1)], [(650, 2), (2, 1)]),
        ("fp8_block_2d", None, torch.float32, [(2, 6), (6, 1)], [(6, 2), (2, 1)]),
        ("fp8_row", None, torch.float32, [(131, 1), (1, 1)], [(0,), (1,)]),
        ("fp8_tensor", None, torch.float32, [(1, 1), (1, 1)], [(0,), (1,)]),
    ],
)
def test_the_layout_of_scales(device, format, layout, dtype, row, col):
    q = quantize(normals(131, 650, device)[1], **keywords_for(format, layout, device))
    assert [[t.shape, t.stride(), t.dtype] for t in q[2:]] == [[*row, dtype], [*col, dtype]]


@pytest.mark.parametrize(("format", "layout"), EVERY_LAYOUT)
@pytest.mark.parametrize("rows", [0, 131])
def test_fused_and_unfused_give_the_same_bytes(device, format, layout, rows):
    x, grad = normals(rows, 384, device)
    keywords = keywords_for(format, layout, device)
    values = gated_act(x.requires_grad_())
    values.backward(grad)
    assert_same(gated_act_quantize(x, **keywords), quantize(values, **keywords))
    q = gated_act_quantize_backward(x, grad_output=grad, **keywords)
    assert_same(q, quantize(x.grad, **keywords))
    assert_same(q, reference.quantize(x.grad, **keywords))


@pytest.mark.parametrize(("format", "layout"), EVERY_LAYOUT)
def test_a_round_trip_is_within_half_a_step(device, format, layout):
    x, keywords = (
        normals(3 * 45, 431, device)[1].view(3, 45, 431),
        keywords_for(format, layout, device),
    )
    q = quantize(x, **keywords)
    for colwise in (False, True)[: 1 + keywords["colwise"]]:
        values = dequantize(*q[colwise::2], format=format, scale_layout=layout, colwise=colwise)
        assert values.shape == q[colwise].shape
        assert (
            (values.view(x.shape) - x).abs() <= (x.float().abs() / 15.99).clamp(min=2**-14)
        ).all()


def test_known_scales_and_codes(device):
    x = torch.zeros(4, 130, dtype=torch.bfloat16, device=device)
    x[0, :3], x[0, 128] = torch.tensor([896, -3, -0.0]), 5
    x[2, 1], x[3, 129] = torch.nan, -torch.inf
    q = quantize(x, format="fp8_block", amax_floor=1e-4)
    least, five = (torch.tensor([1e-4, 5]) / torch.tensor([448.0, 448])).tolist()
    expected = [[2, five], [least, least], [torch.nan, least], [least, torch.nan]]
    torch.testing.assert_close(
        q.row_scales.cpu(), torch.tensor(expected), rtol=0, atol=0, equal_nan=True
    )
    codes = as_bytes(q.row_output)
    assert codes[0, [0, 1, 2, 3, 128]].tolist() == [0x7E, 0xBC, 0x80, 0, 0x7E]
    assert (codes[2:] == 0x7F).tolist() == [[True] * 128 + [False] * 2, [False] * 128 + [True] * 2]

    packed = quantize(x, format="fp8_block", scale_layout="packed", pow2_scales=True).row_scales
    assert packed[0].item() == 128 | 121 << 8  # 2, and 5 / 448 rounded up to 2^-6
    assert packed[2].item() & 255 == 255

    given = quantize(x, format="fp8_tensor", scale=torch.ones(1, device=device))
    assert as_bytes(given.row_output)[[0, 0, 2, 2, 3], [0, 1, 0, 1, 129]].tolist() == [
        0x7E,
        0xC4,
        0,
        0x7F,
        0x7F,
    ]


def test_the_scale_of_any_fp32_amax(device):
    torch.manual_seed(0)
    count = 2**22 if device.type == "cuda" else 2**14
    x = torch.randint(0x7F800000, (count, 1), device=device).int().view(torch.float32)
    x = x * torch.cat([torch.ones_like(x), torch.rand(count, 7, device=device)], 1)
    keywords = {"format": "fp8_row", "amax_floor": 1e-30}
    assert_same(quantize(x, **keywords), reference.quantize(x, **keywords))


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block", "fp8_block_2d"])
@pytest.mark.parametrize(
    ("rows", "pad_to"), [(1, 128), (131, 16), (131, 32), (257, 64), (256, 128)]
)
def test_pad_to_is_like_rows_of_zeros_on_the_colwise_side_alone(device, format, rows, pad_to):
    x, keywords = normals(rows, 384, device)[0], {"format": format, "colwise": True}
    plain = gated_act_quantize(x, **keywords)
    longer = gated_act_quantize(F.pad(x, (0, 0, 0, -rows % pad_to)), **keywords)
    expected = longer._replace(row_output=plain.row_output, row_scales=plain.row_scales)
    buffers = Guarded(expected)
    gated_act_quantize(x, pad_to=pad_to, out=buffers.out, **keywords)
    buffers.assert_holds(expected)
    assert_same(gated_act_quantize(x, pad_to=pad_to, **keywords), expected)


def test_square_blocks_have_the_same_codes_on_both_sides(device):
    q = quantize(normals(300, 200, device)[1], format="fp8_block_2d", colwise=True)
    assert torch.equal(as_bits(q.row_output), as_bits(q.col_output))
    assert torch.equal(q.row_scales, q.col_scales.t())


@pytest.mark.parametrize("layout", ["swizzled", "linear"])
def test_torchao_reads_mxfp8(device, layout):
    needs(importlib.util.find_spec("torchao"), "torchao")
    from torchao.prototype.mx_formats.mx_tensor import to_dtype
    from torchao.prototype.mx_formats.utils import from_blocked

    x, gating = normals(160, 288, device)[0], {"activation": GPT_OSS, "interleaved": True}
    q, exact = (
        gated_act_quantize(x, scale_layout=layout, colwise=True, **gating),
        gated_act(x, **gating),
    )
    for codes, scales, values in [(*q[::2], exact), (q.col_output.t(), q.col_scales, exact.t())]:
        if layout == "swizzled":
            scales = from_blocked(as_bytes(scales), len(codes), codes.shape[1] // 32)
        theirs = to_dtype(
            codes, scales.contiguous().view(q.row_scales.dtype), codes.dtype, 32, torch.float32
        )
        assert relative_error(theirs, values.double()) < 0.03


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return torch.device("cuda")


def check_product(product, a, b):
    """`a` and `b` are the dequantized factors. The product is rounded to BF16."""
    assert relative_error(product, a.double() @ b.double()) < 2**-8


@pytest.mark.gpu
def test_pytorch_multiplies_fp8_block(hopper):
    x, grad = normals(512, 1024, hopper)
    weight = quantize(normals(512, 1024, hopper, 1)[1], format="fp8_block_2d")
    w = dequantize(*weight[::2], format="fp8_block_2d")
    h = gated_act_quantize(x, format="fp8_block", colwise=True)
    a = dequantize(*h[::2], format="fp8_block")
    factors = h.row_output, weight.row_output.t()
    check_product(
        torch._scaled_mm(*factors, h.row_scales, weight.row_scales.t(), out_dtype=torch.bfloat16),
        a,
        w.t(),
    )
    kinds = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    check_product(
        F.scaled_mm(*factors, h.row_scales, kinds[0], weight.row_scales.t(), kinds[1]), a, w.t()
    )

    # A weight's gradient sums over tokens, so it takes both factors' colwise sides.
    dx = gated_act_quantize_backward(x, grad_output=grad, format="fp8_block", colwise=True)
    product = torch._scaled_mm(
        dx.col_output.t(), h.col_output, dx.col_scales, h.col_scales.t(), out_dtype=torch.bfloat16
    )
    left, right = (dequantize(*q[1::2], format="fp8_block", colwise=True) for q in (dx, h))
    check_product(product, left.t(), right)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_row", "fp8_tensor"])
def test_pytorch_multiplies_fp8_row_and_fp8_tensor(hopper, format):
    keywords = keywords_for(format, None, hopper)
    h = gated_act_quantize(normals(131, 1040, hopper)[0], **keywords)
    weight = quantize(normals(272, 1040, hopper, 1)[1], **keywords)
    product = torch._scaled_mm(
        h.row_output,
        weight.row_output.t(),
        h.row_scales,
        weight.row_scales.t(),
        out_dtype=torch.bfloat16,
    )
    check_product(
        product, dequantize(*h[::2], format=format), dequantize(*weight[::2], format=format).t()
    )
