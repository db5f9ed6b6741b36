"""RoPE: every program against the reference, the formula itself, layouts, caches and refusals."""

import random

import pytest
import torch
from seeded import seeded_programs
from support import SHIPPED, Guarded, as_bits, assert_same_values, relative_error

from cake_jit import norm_rope, reference, rms_norm, rope
from cake_jit.families.rope.workloads import partly_rotated
from cake_jit.jit.program import Program
from cake_jit.tuning.race import Judge

FP8 = torch.float8_e4m3fn


def normals(device, *shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_all_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_values(ours, theirs)


@pytest.mark.parametrize("form", SHIPPED.family_of("rope.fwd").forms)
def test_seeded_programs_give_the_references_results(form, device):
    pick = random.Random(form).choice
    for program in seeded_programs(form, device, 10 if device.type == "cuda" else 3):
        for width in (2, 8, 16, 33, 64, 80, 128, 256, 264, 512, 8192):
            pairs = pick([width // 2, width // 2, width // 4, min(width // 2, 16)])
            shape = (pick([1, 16, 35, 1030 if width < 200 else 3]), pick([1, 4, 7]), pick([1, 2]))
            case = partly_rotated(form, (*shape, width), pairs, device, program.options)
            assert Judge(case, case.reference()).accepts(program, device), (program, shape, width)


@pytest.mark.gpu
@pytest.mark.parametrize("form", SHIPPED.family_of("rope.fwd").forms)
@pytest.mark.parametrize(
    ("options", "width", "heads"),
    [
        ({"per_column": True}, 128, 2),
        ({"interleaved": True, "angles": "fp32"}, 64, 1),
        ({"dtype": "fp16"}, 256, 4),
    ],
)
def test_tiles_give_the_references_results(form, options, width, heads):
    device = torch.device("cuda", 0)
    tile = {"tile_cols": width, "heads_per_thread": heads}
    program = Program(SHIPPED.family_of(form), form, "cuda", options, tile)
    for shape in (1, 1, 1), (35, 7, 2), (4100, 5, 3):
        case = partly_rotated(form, (*shape, width), width // 2, device, options)
        assert Judge(case, case.reference()).accepts(program, device), shape


@pytest.mark.parametrize("interleaved", [False, True])
def test_it_is_a_complex_product(interleaved, device):
    q, k, angles = normals(device, (2, 4, 9, 40), (2, 1, 9, 40), (2, 1, 9, 16), dtype=torch.float32)
    found = rope(q, k, angles.cos(), angles.sin(), interleaved=interleaved)
    a, b = (slice(0, 32, 2), slice(1, 32, 2)) if interleaved else (slice(16), slice(16, 32))
    for x, y in zip((q, k), found, strict=True):
        exact = torch.complex(x[..., a].double(), x[..., b].double()) * (1j * angles.double()).exp()
        assert relative_error(y[..., a], exact.real) < 2e-7 > relative_error(y[..., b], exact.imag)
        assert y[..., 32:].equal(x[..., 32:])


LAYOUTS = {
    "batch, heads, tokens": ((2, 4, 5), (2, 2, 5), (2, 1, 5)),
    "shared by the batch": ((2, 4, 5), (2, 4, 5), (5,)),
    "batch, tokens, heads": ((2, 5, 4), (2, 5, 1), (1, 5, 1)),
    "tokens, batch, heads": ((5, 2, 4), (5, 2, 3), (5, 1, 1)),
    "heads first": ((4, 2, 5), (2, 2, 5), (2, 5)),
    "angles for each head": ((2, 4, 5), (2, 4, 5), (2, 4, 5)),
    "no heads": ((2, 5), (2, 5), (2, 5)),
    "one matrix": ((5,), (5,), (5,)),
    "one position": ((4,), (2,), ()),
    "no keys": ((5, 4), (5, 0), (5, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [32, 22])
def test_any_layout_is_read_in_place(layout, width, device, monkeypatch):
    q_shape, k_shape, angle_shape = LAYOUTS[layout]

    def reversed_in_memory(shape, columns):
        values = torch.randn(*reversed(shape), columns + 8, device=device).bfloat16()[..., 8:]
        return values.permute(*reversed(range(len(shape))), -1)

    q, k = (reversed_in_memory(each, width) for each in (q_shape, k_shape))
    angles = [reversed_in_memory(angle_shape, width // 2) for _ in range(2)]
    weights = normals(device, width, width)
    expected = reference.rope(q, k, *angles), reference.norm_rope(q, k, *weights, *angles)
    monkeypatch.setattr("cake_jit.ops.views.as_rows", None)  # which would copy
    assert_all_same(rope(q, k, *angles), expected[0])
    assert_all_same(norm_rope(q, k, *weights, *angles), expected[1])
    assert rope(q, k, *angles, inplace=True)[0] is q
    assert_all_same((q, k), expected[0])


@pytest.mark.parametrize("width", [64, 128, 512, 300])
def test_norm_rope_is_rms_norm_and_then_rope(width, device):
    q, k, q_weight, k_weight, cos, sin = normals(
        device, (9, 4, width), (9, 2, width), width, width, *[(9, 1, 32)] * 2
    )
    norm = {"weight_offset": 1.0, "round_before_weight": True}
    apart = rope(rms_norm(q, q_weight, **norm), rms_norm(k, k_weight, **norm), cos, sin)
    assert_all_same(norm_rope(q, k, q_weight, k_weight, cos, sin, **norm), apart)


def test_a_result_that_is_not_used_has_no_gradient_to_give(device):
    *leaves, cos, sin = normals(
        device, (9, 4, 32), (9, 2, 32), 32, 32, *[(9, 1, 16)] * 2, dtype=torch.float32
    )
    q, k, *_ = leaves = [each.requires_grad_() for each in leaves]
    _, k_grad = torch.autograd.grad(rope(q, k, cos, sin)[0].sum(), (q, k))
    grads = torch.autograd.grad(norm_rope(*leaves, cos, sin)[1].sum(), leaves)
    assert [bool(each.any()) for each in (k_grad, *grads)] == [False, False, True, False, True]


def server_call(device, width=64, dtype=torch.bfloat16, index=torch.int64):
    """Slices of a fused QKV tensor, of one table, and of a cache that is laid out head by head."""
    qkv, table, *weights = normals(device, (7, 8, width), (50, width), width, width)
    q, k, v = qkv.split([4, 2, 2], 1)
    caches = Guarded([torch.empty(3, 2, 2, 4, width, dtype=dtype, device=device)])
    k_cache, v_cache = caches.out[0].transpose(2, 3).unbind(1)
    keywords = {"v": v, "k_cache": k_cache, "v_cache": v_cache}
    keywords["positions"] = torch.tensor([0, 49, 7, 50, -1, 3, 2**30], device=device, dtype=index)
    keywords["slots"] = torch.tensor(
        [11, -1, 0, 12, 2**31 - 1, 5, -(2**31)], device=device, dtype=index
    )
    if dtype.itemsize == 1:
        keywords["k_scale"] = torch.tensor(0.003, device=device)
    return (q, k, *weights, *table.chunk(2, 1)), keywords, caches


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.uint8])
@pytest.mark.parametrize(
    ("width", "index"), [(64, torch.int64), (64, torch.int32), (20, torch.int64)]
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_cache_gets_the_slots_that_it_has(dtype, width, index, compiled, device):
    (args, keywords, caches), (their_args, theirs, expected) = (
        server_call(device, width, dtype, index) for _ in range(2)
    )
    results = reference.norm_rope(*their_args, **theirs)

    def call():
        return norm_rope(*args, **keywords, inplace=True)

    torch.compiler.reset()
    (torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call)()
    assert_all_same(args[:2], results)
    assert args[0].isnan().flatten(1).any(1).tolist() == [False] * 3 + [True, True, False, True]
    assert as_bits(caches.out[0]).equal(as_bits(expected.out[0]))
    is_written = (caches.out[0].view(torch.uint8) != 0xFF).any(-1).all(1).all(1)
    assert is_written.flatten().nonzero().flatten().tolist() == [0, 5, 11]
    caches.assert_nothing_else_written()


def test_a_wide_index_is_not_cut_to_32_bits(device):
    args, keywords, caches = server_call(device)
    keywords["positions"][:] = keywords["slots"][:] = 2**32 + 1
    assert norm_rope(*args, **keywords)[0].isnan().all()
    caches.assert_untouched()


def test_bad_shapes_are_named():
    q, k, cos, table = normals("cpu", (6, 4, 16), (6, 2, 16), (6, 1, 8), (6, 8))
    positions = torch.arange(6)
    for args, keywords, message in [
        ((q, k[..., :8], cos, cos), {}, r"k must have q's shape, \[6, 4, 16\], but for the heads"),
        ((q, k[:5], cos, cos), {}, "k must have q's shape"),
        ((q, k, cos[:5], cos[:5]), {}, r"cos must have a shape that broadcasts against q's"),
        ((q, k, q[..., :8], q[..., :8]), {}, "broadcasts against k's"),
        ((q[..., :15], k[..., :15], cos, cos), {}, "at most one value a pair of 15 columns"),
        ((q, k, cos, cos[..., :4]), {}, r"sin must have shape \[6, 1, 8\]"),
        ((q, k, cos, cos), {"positions": positions}, r"cos must have shape \[length, R / 2\]"),
        ((q, k, table, table), {"positions": positions[:5]}, r"positions must have shape \[6\]"),
        ((q[None, None], k, cos, cos), {}, "q must have at most 4 dimensions"),
        ((q, k, cos.clone().requires_grad_(), cos), {}, "cos and sin must not require grad"),
        ((q, q, cos, cos), {"inplace": True}, "must not overlap"),
        ((q[:1].expand(6, 4, 16), k, cos, cos), {"inplace": True}, "rows that do not overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            rope(*args, **keywords)


def test_a_bad_cache_is_named_and_nothing_is_written():
    args, keywords, caches = server_call("cpu")
    k_cache = keywords["k_cache"]
    for changes, error, message in [
        ({"k_cache": None}, TypeError, "k_cache must be a tensor"),
        ({"slots": None}, TypeError, "slots must be a tensor"),
        ({"v": None}, TypeError, "v must be a tensor"),
        ({"k_cache": k_cache[:, :, :1]}, ValueError, r"k_cache must have shape \[3, 4, 2, 64\]"),
        ({"k_cache": k_cache.float()}, TypeError, "k_cache must have dtype bfloat16"),
        ({"v_cache": k_cache}, ValueError, "v_cache must not overlap k_cache"),
        ({"k_scale": torch.ones(())}, ValueError, "k_scale must be None unless the cache is FP8"),
        ({"v": keywords["v"].clone().requires_grad_()}, ValueError, "requires grad"),
    ]:
        with pytest.raises(error, match=message):
            norm_rope(*args, **keywords | changes)
    caches.assert_untouched()
