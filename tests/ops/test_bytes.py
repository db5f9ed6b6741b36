"""Every program of every form writes the reference's bytes."""

import random

import pytest
import torch
from support import (
    BWD_BOTH,
    FORMS,
    FWD_BOTH,
    SHIPPED,
    Guarded,
    as_bytes,
    assert_same,
    bind_all,
    every_form,
    normals,
    over,
    shipped_programs,
)

from cake_jit import dequantize
from cake_jit.routing.devices import target_of

RAGGED = [(1, 32), (160, 2880), (31, 96), (33, 160), (129, 224), (257, 1056), (16, 64), (130, 32)]
INF, NAN = float("inf"), float("nan")
SPECIALS = [0.0, -0.0, 1.0, -1.0, 448.0, 450.0, 1e-20, -1e-20, 1e-38, 9.2e-41, -9.2e-41, 3.38e38]
SPECIALS += [-3.38e38, -87.0, -87.5, -88.0, -88.5, -89.0, -100.0, 100.0, INF, -INF, NAN]


def every_bf16(device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16)


def block_scaled(device, spread):
    torch.manual_seed(spread)
    for tensor in normals(256, 512, device):
        exponents = torch.randint(-spread, spread + 1, (256, tensor.shape[1] // 32), device=device)
        yield tensor * torch.exp2(exponents).repeat_interleave(32, 1).bfloat16()


def special_values(device):
    """Every triple of special values, each alone in both of its blocks."""
    values = torch.tensor(SPECIALS, dtype=torch.bfloat16, device=device)
    gate, up, grad = map(isolate, torch.cartesian_prod(values, values, values).t())
    return torch.cat([gate, up], 1), grad


def all_gates(device):
    """Each gate is alone in its blocks, so that its result shows however small it is."""
    gate = isolate(every_bf16(device))
    up, grad = normals(gate.shape[0], gate.shape[1] // 2, device)[0], torch.ones_like(gate)
    return torch.cat([gate, up], 1), grad


def all_codes(device, amax):
    """Every BF16 value up to `amax`, in blocks whose maximum it is: each rounding of E4M3."""
    values = every_bf16(device)
    values = values[values.abs() <= amax]
    values = values.repeat(2)[: -(-len(values) // 31) * 31].view(-1, 31)
    up = torch.cat([values, torch.full_like(values[:, :1], amax)], 1) / 32
    return torch.cat([torch.full_like(up, 32), up], 1), torch.ones_like(up)  # silu(32) is 32


def isolate(values):
    """Puts values on the diagonals of 32 x 32 squares, two abreast."""
    values = torch.nn.functional.pad(values, (0, -len(values) % 64))
    return torch.cat(list(torch.diag_embed(values.view(2, -1, 32)).flatten(1, 2)), 1)


def cases(device):
    yield "normals", normals(1024, 512, device)
    yield "blocks scaled by up to 2^8", tuple(block_scaled(device, 8))
    yield "blocks scaled by up to 2^70", tuple(block_scaled(device, 70))
    yield "special values", special_values(device)
    yield "all gates", all_gates(device)
    for amax in (448.0, 2.0**-119, 2.0**120):
        yield f"all codes below {amax}", all_codes(device, amax)
    for rows, k in RAGGED:
        yield f"{rows} x {k}", normals(rows, k, device)


def check_programs(form, programs, device, named_inputs):
    bindings = bind_all(programs, device)
    for name, (x, grad) in named_inputs:
        expected = form.expected(x, grad)
        for program, binding in zip(programs, bindings, strict=True):
            buffers = Guarded(expected)
            binding(*form.arguments(x, grad, *buffers.out))
            buffers.assert_holds(expected, f"on {name} with {program.params}")


@every_form
def test_shipped_programs(form, device):
    check_programs(form, shipped_programs(form, device), device, cases(device))


@pytest.mark.gpu
@every_form
def test_the_software_fp8_of_sm_80(form):
    routes = SHIPPED.spans(form.name, "sm_80", {}).routes
    programs = [form.program("sm_80", **route.params | {"software_fp8": True}) for route in routes]
    check_programs(form, programs, torch.device("cuda"), cases("cuda"))


@every_form
def test_params_never_change_a_bit(form, device):
    generator, programs = random.Random(form.name), []
    family = SHIPPED.family_of(form.name)
    choices = family.backends[device.type].params.by_name
    while len(programs) < (12 if device.type == "cuda" else 2):
        params = {name: generator.choice(choice.values) for name, choice in choices.items()}
        if not family.broken_rule(form.name, device.type, params):
            programs.append(form.program(target_of(device).arch, **params))
    shapes = [*RAGGED, (2048, 2048), (384, 2304), (272, 2080)]
    check_programs(form, programs, device, [(s, normals(*s, device)) for s in shapes])


@every_form
def test_seeded_shapes_and_alignments(form, device):
    generator = random.Random(1)
    for seed in range(25):
        x, grad = normals(generator.randint(1, 300), 32 * generator.randint(1, 20), device, seed)
        expected = form.expected(x, grad)
        buffers = Guarded(expected, guard=256 + generator.choice([0, 1, 2, 3, 4, 8]))
        form.call(x, grad, out=buffers.out)
        buffers.assert_holds(expected, f"at {x.shape}")


@every_form
def test_sizes_around_each_threshold(form, device):
    k = 256
    starts = SHIPPED.spans(form.name, target_of(device).arch, {}).starts[1:] or [2**15]
    for rows in {start // k + step for start in starts for step in (-1, 0, 1)}:
        x, grad = normals(rows, k, device)
        expected = form.expected(x, grad)
        buffers = Guarded(expected)
        form.call(x, grad, out=buffers.out)
        buffers.assert_holds(expected, f"at {rows} rows")


@over(FWD_BOTH, BWD_BOTH)
@pytest.mark.parametrize(("gate", "up"), [(0, 0), (-100, 1), (1e-20, 1e-20), (-88, 1e-3)])
def test_tiny_results_are_not_nan(form, device, gate, up):
    x = torch.tensor([gate, up], device=device).bfloat16().repeat_interleave(32).repeat(32, 1)
    q = form.call(x, torch.ones_like(x[:, :32]))
    assert dequantize(q.row_output, q.row_scales).isfinite().all()
    assert dequantize(q.col_output, q.col_scales, colwise=True).isfinite().all()
    assert_same(q, form.expected(x, torch.ones_like(x[:, :32])))


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_a_nan_or_infinity_spoils_its_own_block_only(device, poison):
    x, _ = normals(96, 128, device)
    x[40, 128 + 70] = 0
    clean = FWD_BOTH.call(x, None)
    x[40, 128 + 70] = poison
    spoilt = FWD_BOTH.call(x, None)

    as_bytes(clean.row_output)[40, 64:96] = 0x7F
    as_bytes(clean.col_output)[32:64, 70] = 0x7F
    as_bytes(clean.row_scales).view(-1)[40 % 32 * 16 + 40 // 32 * 4 + 2] = 255
    as_bytes(clean.col_scales)[70 % 32 * 16 + 70 // 32 * 4 + 1] = 255
    assert_same(spoilt, clean)


def check_first_and_last_rows(form, q, x, grad):
    """For inputs too large for the reference."""
    rows, width = len(x), x.shape[1] if form.backward else x.shape[1] // 2
    for start, stop in [(0, 256), (rows // 128 * 128 - 128, rows)]:
        expected = form.expected(x[start:stop], grad[start:stop])
        actual = [q.row_output[start:stop], q.col_output[start:stop]]
        actual += [q.row_scales[start : stop + -stop % 128], q.col_scales]
        if form.colwise:
            tiles = as_bytes(q.col_scales).view(-(-width // 128), -1, 512)
            actual[3] = tiles[:, start // 128 : -(-stop // 128)].flatten()
        assert_same(actual, expected, f"in rows {start} to {stop}")


@pytest.fixture
def large_gpu():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    yield torch.device("cuda")
    torch.cuda.empty_cache()


@pytest.mark.gpu
@every_form
def test_a_very_wide_row(form):
    device = torch.device("cuda")
    inputs = [("one row", normals(1, 2**20, device))]
    check_programs(form, shipped_programs(form, device), device, inputs)


@pytest.mark.gpu
def test_more_than_65535_rows_of_tiles(large_gpu):
    for form in FORMS:
        programs = shipped_programs(form, large_gpu)
        for program, binding in zip(programs, bind_all(programs, large_gpu), strict=True):
            band_rows = program.params["tile_rows"] * program.params["band_tiles"]
            x, grad = normals(65536 * band_rows + 48, 32, large_gpu)
            q = form.call(x, grad)
            for tensor in q:
                as_bytes(tensor).fill_(0xFF)
            binding(*form.arguments(x, grad, *q))
            check_first_and_last_rows(form, q, x, grad)
            del x, grad, q


@pytest.mark.gpu
def test_past_2_to_the_31_elements(large_gpu):
    x, grad = normals(65664, 16384, large_gpu)
    for form in FORMS:
        check_first_and_last_rows(form, form.call(x, grad), x, grad)
