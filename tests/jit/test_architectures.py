"""Compilers, and what they make of the activation kernel."""

import itertools
import runpy

import pytest
from cubins import check_cubin, need_compiler
from processes import run
from support import BWD_BOTH, FWD_ROW, ROOT, SHIPPED, Guarded, needs, normals

import cake_jit
from cake_jit.jit import cache
from cake_jit.jit.entry import LOG
from cake_jit.jit.resources import read_resources
from cake_jit.ops.workload import every_combination


def kernels_of(entry):
    resources = read_resources(entry.read(LOG).decode())
    return [each.kernel.removeprefix("gated_act_") for each in resources]


@pytest.mark.parametrize("name", ["nvrtc", "nvcc"])
def test_each_compiler_builds(name, empty_cache, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_COMPILER", name)
    need_compiler("sm_90a")
    (entry,) = cache.obtain(BWD_BOTH.program("sm_90a").units("sm_90a")[1:])
    assert entry.manifest["compiler"].startswith(name)
    check_cubin(entry)
    assert kernels_of(entry) == ["aligned", "any", "whole"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
def test_only_empty_kernels_are_left_out_of_the_resources(arch):
    need_compiler(arch)
    program = cake_jit.route("gated_act.fp8_row_bwd_row", arch, 0, weighted=True).program
    assert kernels_of(*cache.obtain(program.units(arch)[1:])) == ["aligned", "any", "sum_rows"]


@pytest.mark.gpu
def test_nvcc_writes_the_same_bytes(empty_cache, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_COMPILER", "nvcc")
    need_compiler("sm_90a")
    x, grad = normals(200, 1024, "cuda")
    for form in (FWD_ROW, BWD_BOTH):
        expected = form.expected(x * 40, grad)
        buffers = Guarded(expected)
        form.call(x * 40, grad, out=buffers.out)
        buffers.assert_holds(expected)


def test_blackwells_forward_row_takes_at_most_18_instructions_an_element():
    script = runpy.run_path(str(ROOT / "scripts/count_instructions.py"))
    needs(script["find_nvdisasm"](), "nvdisasm")
    if need_compiler("sm_100a").version < (13, 1):
        pytest.skip("the direct conversion to E4M3 needs CUDA 13.1")
    counts = script["per_element"](FWD_ROW.name, "sm_100a", 4096 * 7168)
    assert counts["MUFU.EX2"] == 1  # the walk took in the whole path
    assert counts["FFMA2"] == 0.5
    assert any(opcode.startswith("F2FP.SATFINITE.E4M3.BF16") for opcode in counts)
    assert sum(counts.values()) <= 18


PRINT_FLAWS = r"""
#include <cstdio>
#include <cstdlib>

#include "gated_act/geometry.h"

void cake::unknown_name(const char*, const char*) { abort(); }

int main() {
  using namespace cake::gated_act;
  char format[64];
  int rowwise, colwise;
  for (Tile t{}; scanf("%63s %d %d %d %d %d %d %d", format, &rowwise, &colwise, &t.rows, &t.cols,
                       &t.rows_per_thread, &t.cols_per_thread, &t.batches) == 8;) {
    const Form form{Stage::kBackward, cake::format_named(format), rowwise > 0, colwise > 0};
    puts(t.broken_rule(form) ? t.broken_rule(form) : "");
  }
}
"""


def test_the_rules_and_the_kernel_agree_on_which_tiles_are_possible(tmp_path):
    family = SHIPPED.family_of(FWD_ROW.name)
    cuda = family.backends["cuda"]
    # The binding asks the device how much shared memory it has.
    rules = [rule for rule, words in cuda.rules.items() if "shared memory" not in words]
    names = ["tile_rows", "tile_cols", "rows_per_thread", "cols_per_thread", "batches"]
    tiles = every_combination(**{name: cuda.params.by_name[name].values for name in names})
    forms = {
        "{format} {rowwise:d} {colwise:d}".format(**constants): form
        for form, constants in family.forms.items()
        if constants["stage"] == "bwd"
    }
    by_rules = {
        " ".join([words, *map(str, tile.values())]): family.broken_rule(form, "cuda", tile, rules)
        for (words, form), tile in itertools.product(forms.items(), tiles)
    }

    (tmp_path / "flaws.cc").write_text(PRINT_FLAWS)
    (tmp_path / "tiles").write_text("\n".join(by_rules))
    run("g++", "-std=c++17", f"-I{ROOT}/csrc_templates", "flaws.cc", "-o", "flaws", cwd=tmp_path)
    by_kernel = run("sh", "-c", "./flaws < tiles", cwd=tmp_path).stdout.splitlines()
    verdicts = zip(by_rules.items(), by_kernel, strict=True)
    assert [(case, a, b) for (case, a), b in verdicts if bool(a) != bool(b)] == []
    assert {case.rsplit(" ", 5)[0] for case, why in by_rules.items() if not why} == set(forms)


def test_an_impossible_tile_does_not_compile():
    need_compiler("sm_90a")
    program = BWD_BOTH.program("sm_90a", tile_rows=8)
    with pytest.raises(cake_jit.BuildError, match="impossible tile"):
        cache.obtain(program.units("sm_90a")[1:])
