"""What `common/` offers beyond the shipped kernels' needs, through two small families."""

import itertools

import pytest
import torch
from cubins import check_cubin, need_compiler
from support import FIXTURES, FWD_ROW, bind_all

import cake_jit
from cake_jit.jit import cache
from cake_jit.jit.family_file import read_family
from cake_jit.jit.program import Program


def every_program(name):
    family = read_family(FIXTURES / "families" / name)
    (form,) = family.forms
    choices = family.backends["cuda"].params.by_name
    combinations = itertools.product(*(each.values for each in choices.values()))
    return [
        Program(family, form, "cuda", {}, dict(zip(choices, values, strict=True)))
        for values in combinations
    ]


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")


@pytest.mark.compilers
@pytest.mark.parametrize("name", ["row_softmax", "plain_gemm"])
def test_they_compile_without_spills(name):
    need_compiler("sm_90a")
    bindings, kernels = zip(*(each.units("sm_90a") for each in every_program(name)), strict=True)
    _, *cubins = cache.obtain([bindings[0], *kernels])
    for cubin in cubins:
        check_cubin(cubin)


@pytest.mark.gpu
def test_a_cta_or_a_cluster_reduces_a_row(hopper):
    programs = every_program("row_softmax")
    for program, binding in zip(programs, bind_all(programs, "cuda"), strict=True):
        for cols in (1, 63, 513, 40001):
            x = torch.randn(300, cols, device="cuda")
            out = torch.full_like(x, torch.nan)
            binding(x, out)
            error = (out / x.double().softmax(-1) - 1).abs().max()
            assert error < 2e-5, (program.params, cols)


@pytest.mark.gpu
def test_a_plain_gemm_is_an_epilogue(hopper):
    def integers(*shape):
        return torch.randint(-3, 4, shape, device="cuda").bfloat16()

    programs = every_program("plain_gemm")
    for program, binding in zip(programs, bind_all(programs, "cuda"), strict=True):
        for m, n, k in [(1, 8, 8), (130, 200, 72), (4100, 1544, 520)]:
            x, weight, bias = integers(m, k), integers(n, k), integers(n)
            out = x.new_full((m, n), torch.nan)
            binding(x, weight, bias, out)
            expected = x.double() @ weight.double().T + bias
            assert torch.equal(out, expected.bfloat16()), (program.params, m, n, k)


@pytest.mark.parametrize("arch", ["cpu", "sm_90a"])
@pytest.mark.parametrize("constant", ["format", "dtype", "activation"])
def test_an_unknown_name_does_not_compile(arch, constant):
    if arch != "cpu":
        need_compiler(arch)
    program = FWD_ROW.program(arch)
    program.constants[constant] = "unheard_of"
    with pytest.raises(cake_jit.BuildError, match=r"constant|constexpr"):
        cache.obtain(program.units(arch)[1:])
