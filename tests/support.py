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

    def inputs(self, x, grad):
        return (x, grad) if self.backward else (x,)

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


def assert_same(actual, expected, context=""):
    for name, a, e in zip(Quantized._fields, actual, expected, strict=True):
        assert a.shape == e.shape, f"{name} {context}"
        wrong = (as_bytes(a) != as_bytes(e)).sum().item()
        assert wrong == 0, f"{wrong} bytes of {name} differ {context}"


class Guarded:
    """Buffers laid out like a result, full of 0xFF, with guard bytes on both sides."""

    def __init__(self, like, guard=256):
        self.guard = guard
        self.arenas = [
            torch.full((t.numel() + 2 * guard,), 0xFF, dtype=torch.uint8, device=t.device)
            for t in like
        ]
        views = zip(self.arenas, like, strict=True)
        self.out = Quantized(
            *(arena.as_strided(t.shape, t.stride(), guard).view(t.dtype) for arena, t in views)
        )

    def assert_holds(self, expected, context=""):
        assert_same(self.out, expected, context)
        for arena in self.arenas:
            guards = torch.cat([arena[: self.guard], arena[-self.guard :]])
            assert (guards == 0xFF).all(), f"a guard byte was overwritten {context}"

    def assert_untouched(self):
        assert all((arena == 0xFF).all() for arena in self.arenas)


def shipped_programs(form, device):
    """What the routes of any architecture choose, since geometry runs on any GPU."""
    names = ["cpu"] if device.type == "cpu" else map(archs.from_capability, archs.FIRST_CUDA)
    routes = [route for arch in names for route in SHIPPED.spans(form.name, arch, {}).routes]
    return list({route.program.hash: route.program for route in routes}.values())


def bind_all(programs, device):
    target = target_of(device)
    cache.obtain(list({unit: None for program in programs for unit in program.units(target.arch)}))
    return [bind(program, target) for program in programs]


def needs(available, what):
    """Skips where an optional tool is missing. CI installs them all, so there it fails."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
