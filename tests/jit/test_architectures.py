"""The shipped routes compile for every architecture, with both compilers."""

import itertools
import runpy

import pytest
from processes import run
from support import BWD_BOTH, FORMS, FWD_ROW, ROOT, SHIPPED, Guarded, needs, normals

import cake_jit
from cake_jit.jit import cache, compilers
from cake_jit.jit.entry import LOG
from cake_jit.jit.family import flaw
from cake_jit.jit.resources import read_resources
from cake_jit.tuning.workload import every_combination

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_107a", "sm_120a"]


def need_compiler(arch):
    try:
        return compilers.find_cuda_compiler(arch)
    except cake_jit.ToolchainError as error:
        needs(False, f"a compiler: {error}")


def check_cubin(entry):
    log = entry.read(LOG).decode()
    assert entry.read("kernel.cubin").startswith(b"\x7fELF")
    assert "spill stores" in log
    assert [(each.stack_bytes, each.spill_bytes) for each in read_resources(log)] == [(0, 0)] * 3
    assert "warning" not in log


@pytest.mark.parametrize("arch", ARCHS)
def test_every_route_compiles_without_spills(arch):
    need_compiler(arch)
    routes = [route for form in FORMS for route in SHIPPED.spans(form.name, arch, {}).routes]
    for entry in cache.obtain([route.program.units(arch)[1] for route in routes]):
        assert f"for '{arch}'" in entry.read(LOG).decode()
        check_cubin(entry)


@pytest.mark.parametrize("name", ["nvrtc", "nvcc"])
def test_each_compiler_builds(name, empty_cache, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_COMPILER", name)
    need_compiler("sm_90a")
    (entry,) = cache.obtain(BWD_BOTH.program("sm_90a").units("sm_90a")[1:])
    assert entry.manifest["compiler"].startswith(name)
    check_cubin(entry)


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


def test_the_rules_and_the_kernel_agree_on_which_tiles_are_possible(tmp_path):
    family, lines = SHIPPED.family_of(FWD_ROW.name), []
    names = ["tile_rows", "tile_cols", "rows_per_thread", "cols_per_thread"]
    values = {name: family.backends["cuda"].params.by_name[name].values for name in names}
    for form, params in itertools.product([FWD_ROW, BWD_BOTH], every_combination(**values)):
        reason = flaw(family, form.name, "cuda", params)
        if "shared memory" not in (reason or ""):  # which the binding asks of the device
            tile, sides = (
                ", ".join(map(str, params.values())),
                ", ".join(str(int(b)) for b in form[1:]),
            )
            lines.append(
                f"static_assert(!Tile{{{tile}, 1}}.flaw({{{sides}}}) == {int(not reason)});"
            )
    header = '#include "gated_act/problem.h"\nusing cake::gated_act::Tile;\n'
    (tmp_path / "check.cc").write_text(header + "\n".join(lines))
    run("g++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/csrc_templates", tmp_path / "check.cc")


def test_an_impossible_tile_does_not_compile():
    need_compiler("sm_90a")
    program = BWD_BOTH.program("sm_90a", tile_rows=8)
    with pytest.raises(cake_jit.BuildError, match="impossible tile"):
        cache.obtain(program.units("sm_90a")[1:])
