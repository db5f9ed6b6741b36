"""The shipped routes compile for every architecture, and for Hopper with every compiler."""

import collections
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract.cases import FAMILIES
from cubins import check_cubin, disassemble, need_compiler
from processes import OLD_NVRTC
from support import SHIPPED

from cake_jit.jit import cache
from cake_jit.jit.build import build
from cake_jit.jit.entry import LOG
from cake_jit.jit.program import Program

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_107a", "sm_120a"]


def programs_to_compile(family, arch):
    """The first is also built for every other dtype, since instructions such as `wgmma` differ."""
    for i, record in enumerate(records_to_compile(family, arch)):
        choices = family.options_of(record.form)
        options = choices.among(record.when)
        variants = [options]
        if i == 0 and arch == "sm_90a" and "dtype" in choices.by_name:
            variants = [options | {"dtype": each} for each in choices.by_name["dtype"].values]
        for each in variants:
            if not family.broken_rule(record.form, "cuda", {**each, **record.params}):
                yield Program(family, record.form, "cuda", each, record.params)


def records_to_compile(family, arch):
    """Those with a kernel: all for sm_90a, else those that name `arch` and one of each kind.

    Forms of one format are a kind, and a form with no format is one by itself.
    """
    chosen, kinds = [], collections.defaultdict(list)
    for form, constants in family.forms.items():
        records = [
            record for layer in SHIPPED.layers(form, arch) for record in layer if not record.use
        ]
        chosen += [record for record in records if arch == "sm_90a" or arch in record.archs]
        if records:
            kind = constants.get("format", form)
            kinds[kind].append(max(records, key=lambda each: (arch in each.archs, each.min_size)))
    # Each architecture takes another form of a kind, so that together they cover more.
    return chosen + [records[ARCHS.index(arch) % len(records)] for records in kinds.values()]


@pytest.mark.compilers
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_routes_compile_without_spills(family, arch):
    need_compiler(arch)
    units = [program.units(arch)[1] for program in programs_to_compile(family, arch)]
    assert units or arch != "sm_90a" or "cuda" not in family.backends
    for entry in cache.obtain(units):
        assert f"for '{arch}'" in entry.read(LOG).decode()
        check_cubin(entry)


@pytest.mark.compilers
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_kernel_waits_for_the_previous_one_before_it_touches_memory(family):
    """A compiler may hoist a read-only load above `griddepcontrol.wait`, which is ACQBULK."""
    need_compiler("sm_90a")
    last_of_form = {each.form: each for each in programs_to_compile(family, "sm_90a")}
    entries = cache.obtain([program.units("sm_90a")[1] for program in last_of_form.values()])
    with ThreadPoolExecutor(2) as pool:
        listings = list(pool.map(disassemble, entries))
    for entry, listing in zip(entries, listings, strict=True):
        _, *kernels = listing.split(f"\n.text.{family.name}")
        assert any("ACQBULK" in kernel for kernel in kernels)
        for kernel in kernels:
            accesses = re.findall(r"\b(ACQBULK|LDG|STG|LD\.E|ST\.E|ATOMG|REDG|UTMALDG)", kernel)
            assert accesses[:1] in ([], ["ACQBULK"]), (entry.manifest["name"], kernel[:40])


@pytest.fixture(params=["nvrtc 12.8", "nvcc"])
def compile_for_hopper(request, shared_cache, monkeypatch):
    """Builds with a compiler other than the default, in a cache that has only that one's builds."""
    name = request.param
    monkeypatch.setenv("CAKE_JIT_CACHE_DIR", str(shared_cache / name))
    monkeypatch.setenv("CAKE_JIT_COMPILER", name.split()[0])
    monkeypatch.setenv("CAKE_JIT_NVRTC", str(OLD_NVRTC))
    need_compiler("sm_90a")

    def compile_all(programs):
        if name == "nvcc":  # is slow, and has the default NVRTC's code generator
            programs = {each.form: each for each in programs}.values()
        programs = list(programs)
        most = 8 if name == "nvcc" else 24  # hundreds differ only in their sizes or formats
        programs = programs[:: 1 + len(programs) // (most + 1)]
        units = [program.units("sm_90a")[1] for program in programs]
        build(units)
        entries = [cache.look_up(unit).entry for unit in units]
        assert all(entry.manifest["compiler"].startswith(name) for entry in entries)
        return entries

    return compile_all


@pytest.mark.compilers
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_other_compilers_lose_no_performance_on_hopper(family, compile_for_hopper):
    for entry in compile_for_hopper(programs_to_compile(family, "sm_90a")):
        check_cubin(entry)
