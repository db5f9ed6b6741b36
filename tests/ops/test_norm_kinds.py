"""LayerNorm, and RMSNorm with a gate or groups."""

import random

import pytest
import torch
import torch.nn.functional as F
from seeded import seeded_programs
from support import SHIPPED, assert_same_values, relative_error

from cake_jit import add_layer_norm, layer_norm, reference, rms_norm
from cake_jit.families.rms_norm.workloads import workload
from cake_jit.jit.program import Program
from cake_jit.tuning.race import Judge

FORMS = [
    form for form, its in SHIPPED.family_of("rms_norm.fwd").forms.items() if its["kind"] != "rms"
]


@pytest.mark.parametrize("form", FORMS)
def test_seeded_programs_give_the_references_results(form, device):
    pick = random.Random(form).choice
    for program in seeded_programs(form, device, 6 if device.type == "cuda" else 2):
        for width in (7, 24, 128, 250, 264, 1040, 8208, 40001, 70000):
            rows = pick(
                [2, 3, 70 if device.type == "cuda" else 4] if width > 9000 else [1, 6, 131, 700]
            )
            case = workload(form, (rows, width), device, **program.options)
            assert Judge(case, case.reference()).accepts(program, device), (program, rows, width)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "options", "threads", "chunks", "rows", "more"),
    [
        ("fwd", {}, 16, 1, 4, {}),
        ("gated_fwd", {"gate_first": True}, 8, 2, 2, {"row_ahead": True}),
        ("layer_fwd", {"weight": "fp32"}, 64, 1, 8, {"persistent": True}),
        ("add_layer_fwd", {"dtype": "fp32"}, 128, 2, 2, {"persistent": True, "cluster": 4}),
        ("grouped_fwd", {"dtype": "fp16"}, 256, 8, 1, {"row_ahead": True, "cluster": 2}),
    ],
)
def test_tiles_give_the_references_bits(form, options, threads, chunks, rows, more):
    device, cluster = torch.device("cuda", 0), more.get("cluster", 1)
    if cluster > 1 and torch.cuda.get_device_capability(device) < (9, 0):
        pytest.skip("needs clusters")
    form = f"rms_norm.{form}"
    tile = {"tile_threads": threads, "tile_chunks": chunks, "tile_rows": rows, "tile_resident": 512}
    program = Program(SHIPPED.family_of(form), form, "cuda", options, tile | more)
    widest = 8 * threads * chunks * cluster
    many = 2**23 // widest + 6  # a few rows take no tile
    for shape in (many, widest), (many, 8), (many, widest * 5 // 8 - 8), (many, widest + 8):
        case = workload(form, shape, device, **options)
        assert Judge(case, case.reference()).accepts(program, device), shape


@pytest.mark.parametrize("width", [40, 431, 4096, 32768])
def test_a_row_near_1000_with_a_spread_of_1(width, device):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 9, width, device=device)
    leaves = [each.requires_grad_() for each in (x + 1000, *torch.randn(2, width, device=device))]
    exact = [each.detach().double().requires_grad_() for each in leaves]
    found, expected = layer_norm(*leaves), F.layer_norm(exact[0], [width], *exact[1:])
    found = found, *torch.autograd.grad(found, leaves, grad)
    expected = expected, *torch.autograd.grad(expected, exact, grad.double())
    assert max(map(relative_error, found, expected)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [3, 4096, 65536, 2**20])
def test_gradients_of_rows_that_are_far_from_zero_or_from_their_first_values(width, dtype, device):
    """The GPU's backward starts from the mean of a row's first values."""
    torch.manual_seed(0)
    x, grad = torch.randn(2, 4, width, device=device)
    x[0] = x[0] * 8 + 1000
    x[1, 0], x[2, :4], x[3] = 3000, 3000, 1000
    leaf = x.to(dtype).requires_grad_()
    exact, grad = leaf.detach().double().requires_grad_(), grad.to(dtype)
    (found,) = torch.autograd.grad(layer_norm(leaf, None), leaf, grad)
    (expected,) = torch.autograd.grad(F.layer_norm(exact, [width]), exact, grad.double())
    assert max(map(relative_error, found, expected)) < max(torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_a_frozen_vector_leaves_the_others_gradient(trained, device):
    x, vectors = (
        torch.randn(5, 32, device=device),
        {n: torch.randn(32, device=device) for n in ("weight", "bias")},
    )
    leaf = vectors[trained].requires_grad_()
    found, expected = (
        torch.autograd.grad(y.square().sum(), leaf)
        for y in (layer_norm(x, **vectors), F.layer_norm(x, [32], **vectors))
    )
    torch.testing.assert_close(found, expected)


def test_in_place_leaves_the_result_and_the_sum(device):
    x, residual = torch.randn(2, 5, 264, device=device).bfloat16()
    weight, bias = torch.randn(2, 264, device=device)
    expected = reference.add_layer_norm(x, residual, weight, bias, weight_offset=1)
    add_layer_norm(x, residual, weight, bias, weight_offset=1, inplace=True)
    assert_same_values(x, expected[0])
    assert_same_values(residual, expected[1])


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("group_size", [None, 1, 16, 48])
def test_gates_and_groups_are_the_formula(gate_first, group_size, device):
    torch.manual_seed(0)
    x, gate = torch.randn(3, 7, 2, 96, device=device).unbind(2)
    weight = torch.randn(96, device=device)
    before, after = (F.silu(gate.double()), 1) if gate_first else (1, F.silu(gate.double()))
    groups = (x.double() * before).unflatten(-1, (-1, group_size or 96))
    exact = F.rms_norm(groups, groups.shape[-1:], eps=1e-6).flatten(-2) * weight * after
    found = rms_norm(x, weight, gate=gate, gate_first=gate_first, group_size=group_size)
    assert relative_error(found, exact) < 1e-6


def test_bad_settings_are_named():
    x, weight = torch.ones(2, 12), torch.ones(12)
    for keywords, error, message in [
        ({"group_size": 5}, ValueError, "group_size must divide the width, 12, got 5"),
        ({"group_size": 0}, ValueError, "group_size must divide"),
        ({"group_size": 4.0}, TypeError, "group_size must be an integer"),
        ({"gate_first": True}, ValueError, "gate_first needs a gate"),
        ({"gate": x[:1]}, ValueError, r"gate must have shape \[2, 12\]"),
    ]:
        with pytest.raises(error, match=message):
            rms_norm(x, weight, **keywords)
    with pytest.raises(TypeError, match="bias must have dtype float32"):
        layer_norm(x.bfloat16(), weight, weight.bfloat16())
