"""The shipped routes compile for every architecture, with both compilers."""

import pytest
from support import BWD_BOTH, FORMS, FWD_ROW, SHIPPED, Guarded, needs, normals

import cake_jit
from cake_jit.jit import cache, compilers
from cake_jit.jit.entry import LOG
from cake_jit.jit.resources import read_resources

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


def test_an_impossible_tile_does_not_compile():
    need_compiler("sm_90a")
    program = BWD_BOTH.program("sm_90a", tile_rows=8)
    with pytest.raises(cake_jit.BuildError, match="impossible tile"):
        cache.obtain(program.units("sm_90a")[1:])
