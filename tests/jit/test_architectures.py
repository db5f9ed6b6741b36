"""The shipped routes compile for every architecture, and for Hopper with every compiler."""

import collections
import itertools
import re
import runpy

import pytest
from processes import OLD_NVRTC, run
from support import BWD_BOTH, FWD_ROW, ROOT, SHIPPED, Guarded, needs, normals

import cake_jit
from cake_jit.jit import cache, compilers
from cake_jit.jit.build import build
from cake_jit.jit.entry import LOG
from cake_jit.jit.program import Program
from cake_jit.jit.resources import read_resources
from cake_jit.ops.workload import every_combination

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_107a", "sm_120a"]
FAMILIES = list(dict.fromkeys(map(SHIPPED.family_of, SHIPPED.forms())))
# The constant that sorts a family's forms into kinds. Without one, each form is a kind.
KIND = {"gated_act": "format", "rms_norm": "format"}


def need_compiler(arch):
    try:
        return compilers.find_cuda_compiler(arch)
    except cake_jit.ToolchainError as error:
        needs(False, f"a compiler: {error}")


def check_cubin(entry):
    log = entry.read(LOG).decode()
    what = [entry.manifest[key] for key in ("name", "options", "params")]
    assert entry.read("kernel.cubin").startswith(b"\x7fELF")
    assert "spill stores" in log
    used = {(each.stack_bytes, each.spill_bytes) for each in read_resources(log)}
    assert used == {(0, 0)}, what
    assert "warning" not in log, what
    # ptxas files these under "info", as in "(C7515) Potential Performance Loss: ... serialized".
    assert not re.findall(r"(?im)^.*(?:\(C\d{4}\)|performance loss).*", log), what


def kernels_of(entry):
    resources = read_resources(entry.read(LOG).decode())
    return [each.kernel.removeprefix("gated_act_") for each in resources]


def programs_to_compile(family, arch):
    for record in records_to_compile(family, arch):
        options = family.options_of(record.form).among(record.when)
        yield Program(family, record.form, "cuda", options, record.params)
        if family.name == "gated_gemm":  # wgmma has an instruction for each dtype
            yield Program(family, record.form, "cuda", options | {"dtype": "fp16"}, record.params)


def records_to_compile(family, arch):
    """Those with a kernel: all for sm_90a, else those that name `arch` and one of each kind."""
    chosen, kinds = [], collections.defaultdict(list)
    for form, constants in family.forms.items():
        records = [
            record for layer in SHIPPED.layers(form, arch) for record in layer if not record.use
        ]
        chosen += [record for record in records if arch == "sm_90a" or arch in record.archs]
        if records:
            kind = constants[KIND[family.name]] if family.name in KIND else form
            kinds[kind].append(max(records, key=lambda each: (arch in each.archs, each.min_size)))
    # Each architecture takes another form of a kind, so that together they cover more.
    return chosen + [records[ARCHS.index(arch) % len(records)] for records in kinds.values()]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_routes_compile_without_spills(family, arch):
    need_compiler(arch)
    units = [program.units(arch)[1] for program in programs_to_compile(family, arch)]
    assert units or arch != "sm_90a" or "cuda" not in family.backends
    for entry in cache.obtain(units):
        assert f"for '{arch}'" in entry.read(LOG).decode()
        check_cubin(entry)


@pytest.fixture(params=["nvrtc 12.8", "nvcc"])
def compile_for_hopper(request, shared_cache, monkeypatch):
    """Builds with a compiler other than the default, in a cache that has only that one's builds."""
    name = request.param
    monkeypatch.setenv("CAKE_JIT_CACHE_DIR", str(shared_cache / name))
    monkeypatch.setenv("CAKE_JIT_COMPILER", name.split()[0])
    monkeypatch.setenv("CAKE_JIT_NVRTC", str(OLD_NVRTC))
    need_compiler("sm_90a")

    def compile_all(programs):
        units = [program.units("sm_90a")[1] for program in programs]
        build(units)
        entries = [cache.look_up(unit).entry for unit in units]
        assert all(entry.manifest["compiler"].startswith(name) for entry in entries)
        return entries

    return compile_all


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_other_compilers_lose_no_performance_on_hopper(family, compile_for_hopper):
    for entry in compile_for_hopper(programs_to_compile(family, "sm_90a")):
        check_cubin(entry)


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

#include "gated_act/geometry.h"

int main() {
  using namespace cake::gated_act;
  char format[64];
  int rowwise, colwise;
  for (Tile t{}; scanf("%63s %d %d %d %d %d %d %d", format, &rowwise, &colwise, &t.rows, &t.cols,
                       &t.rows_per_thread, &t.cols_per_thread, &t.batches) == 8;) {
    const Form form{Stage::kBackward, cake::fp8::format_named(format), rowwise > 0, colwise > 0};
    puts(t.flaw(form) ? t.flaw(form) : "");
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
