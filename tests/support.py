"""Forms, inputs and comparisons that the tests share."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import cake_jit
from cake_jit import Quantized, reference
from cake_jit.jit import arch as archs
from cake_jit.jit import cache
from cake_jit.jit.program import Program
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind
from cake_jit.routing.table import Table

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
SHIPPED = Table()


class Form(NamedTuple):
    name: str
    backward: bool
    rowwise: bool
    colwise: bool

    def call(self, x, grad, module=cake_jit, **keywords):
        keywords |= {"rowwise": self.rowwise, "colwise": self.colwise}
        if self.backward:
            return module.silu_and_mul_mxfp8_quantize_backward(x, grad, **keywords)
        return module.silu_and_mul_mxfp8_quantize(x, **keywords)

    def expected(self, x, grad):
        return self.call(x, grad, reference)

    def arguments(self, x, grad, *out):
        """The binding's."""
        return (x, None, grad if self.backward else None, *[None] * 13, *out, None)

    def program(self, arch, **params):
        return Program(SHIPPED.family_of(self.name), self.name, archs.backend(arch), {}, params)


FORMS = [
    Form(f"gated_act.mxfp8_{direction}_{sides}", direction == "bwd", sides != "col", sides != "row")
    for direction in ("fwd", "bwd")
    for sides in ("row", "col", "both")
]
FWD_ROW, FWD_COL, FWD_BOTH, BWD_ROW, BWD_COL, BWD_BOTH = FORMS


def over(*forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: form.name.partition("mxfp8_")[2])


every_form = over(*FORMS)


def normals(rows, k, device="cpu", seed=0):
    """A `gated_input` and a `grad_output`."""
    generator = torch.Generator(device).manual_seed(seed)
    return tuple(
        torch.randn(rows, width, generator=generator, device=device, dtype=torch.bfloat16)
        for width in (2 * k, k)
    )


def as_bytes(tensor):
    return tensor.view(torch.uint8)


def as_bits(tensor):
    dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(dtypes[tensor.element_size()])


def assert_same_values(actual, expected, context=""):
    """Bit for bit, but that any NaN will do."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    wrong = (as_bits(actual) != as_bits(expected)) & ~(actual.isnan() & expected.isnan())
    assert not wrong.any(), (
        f"{wrong.sum()} values differ {context}: at {wrong.nonzero()[:3].tolist()}, "
        f"{actual[wrong][:3].tolist()} for {expected[wrong][:3].tolist()}"
    )


def assert_same(actual, expected, context=""):
    for name, a, e in zip(Quantized._fields, actual, expected, strict=True):
        assert a.shape == e.shape, f"{name} {context}"
        wrong = (as_bits(a) != as_bits(e)).nonzero()
        assert not len(wrong), f"{len(wrong)} of {name} differ {context}, from {wrong[0].tolist()}"


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


class Guarded:
    """Buffers laid out like a result, full of 0xFF, with guard elements on both sides."""

    def __init__(self, like, guard=256):
        def span(t):
            return t.numel() and 1 + sum(
                (n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)
            )

        self.arenas = [as_bits(t).new_empty(span(t) + 2 * guard).fill_(-1) for t in like]
        views = zip(self.arenas, like, strict=True)
        out = [arena.as_strided(t.shape, t.stride(), guard).view(t.dtype) for arena, t in views]
        self.out = Quantized(*out) if len(out) == 4 else out

    def assert_holds(self, expected, context=""):
        assert_same(self.out, expected, context)
        self.assert_nothing_else_written(context)

    def assert_nothing_else_written(self, context=""):
        for arena, out in zip(self.arenas, self.out, strict=True):
            rest = arena.clone()
            rest.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(-1)
            assert (as_bytes(rest) == 0xFF).all(), f"a guard byte was overwritten {context}"

    def assert_untouched(self):
        assert all((as_bytes(arena) == 0xFF).all() for arena in self.arenas)


def shipped_programs(form, device):
    """What the routes of any architecture choose, since geometry runs on any GPU."""
    names = ["cpu"] if device.type == "cpu" else map(archs.from_capability, archs.FIRST_CUDA)
    programs = [each for arch in names for each in SHIPPED.programs(form.name, arch, {})]
    return list({each.hash: each for each in programs}.values())


def bind_all(programs, device):
    target = target_of(device)
    cache.obtain(list({unit: None for program in programs for unit in program.units(target.arch)}))
    return [bind(program, target) for program in programs]


def needs(available, what):
    """Skips where an optional tool is missing. CI installs them all, so there it fails."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
