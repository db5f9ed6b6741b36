"""A kernel that may work in place loads nothing that it overwrites with `ld.global.nc`."""

import collections
import re

import pytest
from cubins import disassemble, need_compiler

import cake_jit
from cake_jit.jit import cache


def global_loads(form, **options):
    """The opcodes of its kernels' loads. `.CONSTANT` marks the non-coherent path."""
    need_compiler("sm_90a")
    program = cake_jit.route(form, "sm_90a", 4096, **options).program
    (entry,) = cache.obtain(program.units("sm_90a")[1:])
    return collections.Counter(re.findall(r"\bLDG\S*", disassemble(entry)))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("cross_entropy.fused", {}),
        ("cross_entropy.grad", {}),
        ("cross_entropy.rescale", {}),
        # Without a weight, all that they load may be overwritten.
        ("rms_norm.fwd", {"weight": "none"}),
        ("rms_norm.add_fwd", {"weight": "none", "dtype": "fp32"}),
        ("rms_norm.add_mxfp8_fwd", {"weight": "none"}),
    ],
)
def test_loads_in_place_are_coherent(form, options):
    loads = global_loads(form, **options)
    assert any(".128" in each for each in loads)
    assert not [each for each in loads if "CONSTANT" in each]


def test_read_only_logits_take_the_non_coherent_path():
    assert global_loads("cross_entropy.stats")["LDG.E.128.CONSTANT"]
