"""Every form gives the reference's bits, under seeded options, params, shapes and alignments."""

import itertools
import random

import pytest
import torch
from calls import FAMILY, Case, random_case, seeded_programs
from support import bind_all

from cake_jit.jit.program import Program


@pytest.mark.parametrize("form", FAMILY.forms)
def test_seeded_calls(form, device):
    generator, on_gpu = random.Random(form), device.type == "cuda"
    plain = "fp" not in form
    for program, binding in seeded_programs(form, device, (4 if on_gpu else 1) * (1 + 3 * plain)):
        for i in range(14):
            whole = on_gpu and i < 2
            guard = 256 if whole else generator.choice([256, 256, 257, 258, 260])
            random_case(generator, program, device, whole).check(binding, guard, program.params)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block", "fp8_block_2d"])
@pytest.mark.parametrize("padded", [False, True])
def test_columns_that_start_at_every_alignment(format, padded):
    """The two widths take the tiles of different routes."""
    for rows, k in itertools.product([*range(257, 272), 277], [128, 4224]):
        x, grad = (torch.randn(2, rows, n, device="cuda").bfloat16() for n in (2 * k, k))
        keywords = {"format": format, "colwise": True}
        if padded:
            keywords["counts"] = torch.tensor([rows, 200], dtype=torch.int32, device="cuda")
        else:
            x, grad = x[0], grad[0]
        Case("gated_act_quantize", x, keywords).check()
        Case("gated_act_quantize_backward", x, keywords | {"grad_output": grad}).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block", "fp8_block_2d"])
@pytest.mark.parametrize("band_tiles", [2, 8])
def test_bands_of_every_height(format, band_tiles):
    """The heights end in every kind of last tile, in bands that are whole and that are short."""
    device, k = torch.device("cuda", 0), 160 if format == "mxfp8" else 256
    params = {"tile_rows": 128, "batches": 2, "band_tiles": band_tiles}
    forms = [f"gated_act.{format}_{stage}_both" for stage in ("fwd", "bwd")]
    forward, backward = bind_all([Program(FAMILY, f, "cuda", {}, params) for f in forms], device)
    for rows, pad_to in itertools.product([255, 257, 272, 383, 515, 1168, 1420, 2689], [1, 16]):
        x, grad = (torch.randn(rows, n, device=device).bfloat16() for n in (2 * k, k))
        keywords = {"format": format, "colwise": True, "pad_to": pad_to}
        Case("gated_act_quantize", x, keywords).check(forward)
        Case("gated_act_quantize_backward", x, keywords | {"grad_output": grad}).check(backward)


@pytest.mark.parametrize("k", [14336, 24584, 70001])
def test_fp8_row_at_widths_that_are_computed_twice(device, k):
    x, grad = (torch.randn(3, width, device=device).bfloat16() for width in (2 * k, k))
    x[0, -1] = x[1, k] = 300
    weights = torch.randn(3, device=device)
    Case("gated_act_quantize", x, {"format": "fp8_row"}).check()
    keywords = {"format": "fp8_row", "grad_output": grad, "row_weights": weights}
    Case("gated_act_quantize_backward", x, keywords).check()
