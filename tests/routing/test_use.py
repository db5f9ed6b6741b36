"""Records that use the PyTorch fallback or another form, and families that need others."""

import json
import sys

import pytest
import torch
from processes import entries
from ways import family, record, routes

import cake_jit
from cake_jit import RouteError, cli, find
from cake_jit.routing.selection import programs_of, select
from cake_jit.routing.table import Table

WIDTH = "width = { values = [1, 2], default = 1 }"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`one` has both kernels and `gpu` has no CPU kernel. A process reads its routes once."""
    family(tmp_path / "one", "torch = true", options=WIDTH)
    family(tmp_path / "gpu", "torch = true", cpu=False)
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(tmp_path / "routes.toml"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *records: routes(tmp_path, *records)


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert cli.main([*words, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_another_form_serves_with_its_own_sizes(write):
    write(
        record("one.a", 'use = "one.b"', min_size=10, max_size=99),
        record("one.b", "params = { chunk = 1024 }", min_size=20),
        record("one.b", 'use = "torch"', min_size=30),
    )
    found = [cake_jit.route("one.a", "cpu", size, width=2) for size in (9, 10, 20, 30, 99, 100)]
    assert [each.form for each in found] == ["one.a", "one.b", "one.b", "torch", "torch", "one.a"]
    assert (found[2].params, found[2].program.options) == ({"chunk": 1024}, {"width": 2})
    assert (found[3].program, found[3].params, found[3].min_size) == (None, {}, 10)
    assert found[3].source == found[1].source
    assert found[3].via == (cake_jit.route("one.b", "cpu", 30).source,)


def test_only_the_options_that_it_has_are_passed(write, tmp_path):
    family(tmp_path / "two", options="width = { values = [1], default = 1 }")
    write(record("one.a", 'use = "gpu.a"', "sm_80"), record("one.b", 'use = "two.a"', "sm_80"))
    assert cake_jit.route("one.a", "8.0", 0, width=2).program.options == {}
    with pytest.raises(RouteError, match=r"width must be one of 1, got 2: .*record \d uses two.a"):
        cake_jit.route("one.b", "8.0", 0, width=2)


@pytest.mark.parametrize(
    ("form", "text", "words"),
    [
        ("one.a", "", "`params` is missing, or `use`"),
        ("one.a", 'use = "torch"\nparams = {}', "both `params` and `use`"),
        *(("one.a", f"use = {v}", "use must be") for v in ('""', "1", '"one.*"', '"pytorch"')),
        ("one.a", 'use = "one.z"', "unknown form 'one.z'"),
        ("gpu.a", "params = {}", "gpu has no cpu kernel"),
        ("two.a", 'use = "torch"', "two cannot use .* `torch = true`"),
    ],
)
def test_a_bad_record(write, tmp_path, form, text, words):
    family(tmp_path / "two", cpu=False)
    with pytest.raises(RouteError, match=rf"record \d: .*{words}"):
        Table([write(record(form, text, min_size=1))])


def test_a_cycle_needs_a_common_size_and_options(write):
    there = record("one.a", 'use = "one.b"', min_size=10, max_size=20)
    Table([write(there, record("one.b", 'use = "one.a"', min_size=21))]).validate()
    back = record("one.b", 'use = "one.a"\nwhen = { width = 2 }', min_size=20)
    with pytest.raises(RouteError, match=r"size 20: .*cycle: .*3 uses one.b; .*4 uses one.a"):
        Table([write(there, back)]).validate()


def test_a_chain_has_at_most_eight_links(write, tmp_path):
    family(tmp_path / "long", forms=[f"f{n}" for n in range(10)])
    write(*(record(f"long.f{n}", f'use = "long.f{n + 1}"', min_size=1) for n in range(9)))
    assert cake_jit.route("long.f1", "cpu", 1).form == "long.f9"
    with pytest.raises(RouteError, match=r"limit of 8: .*uses long.f1; .*uses long.f9"):
        cake_jit.route("long.f0", "cpu", 1)


def test_find_and_load(write, tmp_path, monkeypatch):
    write(record("one.a", 'use = "one.b"', min_size=1), record("gpu.*", 'use = "torch"'))
    monkeypatch.setenv("CAKE_JIT_RECORD", str(usage := tmp_path / "usage.txt"))
    form, binding = find("one.a", "cpu", 4)
    binding(2.0, torch.ones(4), torch.ones(4), out := torch.empty(4))
    assert (form, out.tolist()) == ("one.b", [3] * 4)
    assert cake_jit.load("one.a", "cpu", 4) is binding
    assert find("gpu.a", "cpu", 4) is None
    assert usage.read_text().splitlines()[1:] == ["one.a width=1", "gpu.a"]
    with pytest.raises(RouteError, match=r"record 4 routes gpu.a on cpu at size 4 to torch"):
        cake_jit.load("gpu.a", "cpu", 4)


def test_torch_routes_need_nothing_built(write, tmp_path, empty_cache, monkeypatch, command):
    family(tmp_path / "ops", 'torch = true\nops = "colorsys"', cpu=False)
    write(record("ops.*", 'use = "torch"'))
    monkeypatch.setenv("CAKE_JIT_NO_COMPILE", "1")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert cake_jit.is_supported("cpu", "ops.*")
    assert not cake_jit.is_supported("cpu", "gpu.*")
    cake_jit.warmup("cpu", "ops.*")
    assert "colorsys" in sys.modules
    assert command("prewarm", "--arch=cpu", "--form=ops.*", "--check")["cached"] == []
    assert ": 0 of " in command("doctor", status=1)["devices"]["cpu"]
    assert entries(empty_cache) == []


def test_prune_keeps_what_a_use_leads_to(write, empty_cache, command):
    write(
        record("one.a", 'use = "one.b"', min_size=1), record("one.b", 'use = "torch"', min_size=9)
    )
    assert len(cake_jit.prewarm("cpu", "one.a").built) == 3
    assert command("cache", "prune", "--unused")["removed"] == []


def test_needs(write, tmp_path):
    family(tmp_path / "top", 'torch = true\nneeds = ["mid.a", "gpu.*"]', cpu=False)
    narrow = "width = { values = [1], default = 1 }"
    family(tmp_path / "mid", 'needs = ["one.[ab]", "mid.a"]', options=narrow)
    family(tmp_path / "wide", 'needs = ["mid.a"]', options=WIDTH)
    write(record("top.a", 'use = "torch"'))

    def taken(form, record=None, **options):
        programs = programs_of(select(form, record, options), "cpu")
        return [(each.form, *each.options.values()) for each in programs]

    assert taken("top.a", width=1) == [("mid.a", 1), ("one.a", 1), ("one.b", 1)]
    assert taken("wide.a", width=2) == [("wide.a", 2), ("one.a", 2), ("one.b", 2)]
    (usage := tmp_path / "usage.txt").write_text("wide.a width=2")
    assert taken("*", usage) == taken("wide.a", width=2)
    assert "no record routes top.b on cpu" in cake_jit.is_supported("cpu", "top.b").reason


def test_a_record_whose_rules_a_call_breaks_is_passed_over(write, command):
    write('[[route]]\nform = "gated_mlp.down"\narch = "sm_90a"\nparams = {}\n')
    assert cake_jit.route("gated_mlp.down", "sm_90a", 1, dtype="fp16").source.endswith("record 3")
    assert cake_jit.route("gated_mlp.down", "sm_90a", 1, dtype="fp32").form == "torch"
    call = ["--form=gated_mlp.down", "--arch=9.0", "--size=1", "--option=dtype=fp32"]
    verdicts = [row["verdict"] for row in command("routes", "explain", *call)["records"]]
    assert verdicts[0] == "passed over, as the kernel takes 16-bit values only"
    assert verdicts.count("chosen") == 1


def test_a_call_that_passes_every_record_over_is_told_why(write, tmp_path):
    rule = '[cpu.rules]\n"too small" = "chunk > 8192 * width"\n[cpu.params]'
    file = tmp_path / "one/family.toml"
    file.write_text(file.read_text().replace("[cpu.params]", rule))
    write()
    assert cake_jit.route("one.a", "cpu", 1).form == "one.a"
    with pytest.raises(RouteError, match=r"no record routes .*record \d is passed over, as too sm"):
        cake_jit.route("one.a", "cpu", 1, width=2)


def test_a_record_need_not_suit_the_default_options(write, tmp_path, command):
    rule = '[cpu.rules]\n"too small" = "chunk * width > 1024"\n[cpu.params]'
    file = tmp_path / "one/family.toml"
    file.write_text(file.read_text().replace("[cpu.params]", rule))
    write(record("one.a", "params = { chunk = 1024 }", min_size=1))
    routes = [cake_jit.route("one.a", "cpu", 1, width=width) for width in (1, 2)]
    assert [each.params["chunk"] for each in routes] == [16384, 1024]
    rows = command("routes", "list", "--form=one.a", "--arch=cpu")["records"]
    assert rows[-1]["hash"] == routes[1].program.hash


def test_another_kind_of_file_gets_no_usage(write, monkeypatch, caplog):
    before = (file := write(record("gpu.a", 'use = "torch"'))).read_text()
    monkeypatch.setenv("CAKE_JIT_RECORD", str(file))
    assert find("gpu.a", "cpu", 1) is None
    assert file.read_text() == before and "not a usage record" in caplog.text


def test_a_record_of_decoding_serves_the_mlp_at_every_size(tmp_path):
    (usage := tmp_path / "usage.txt").write_text("gated_mlp.gate_up dtype=fp16 activation=gelu")
    programs = programs_of(select("*", usage, {}), "sm_90a")
    general = cake_jit.route("gated_act.fwd", "sm_90a", 48 * 14336, dtype="fp16", activation="gelu")
    assert general.program.hash in {each.hash for each in programs}


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ("torch = 1", "torch must be true or false"),
        ("needs = [1]", "needs must be a name"),
        ('needs = ["one.z*"]', "needs: unknown form"),
    ],
)
def test_a_bad_family(write, tmp_path, top, words):
    family(tmp_path / "two", top)
    with pytest.raises(RouteError, match=f"two/family.toml: {words}"):
        Table([write()]).validate()


def test_the_routes_commands(write, command, capsys):
    file, add = write(), ["routes", "add", "--arch=cpu"]
    assert command(*add, "--form=gpu.a", "--use=torch")["hash"] is None
    command(*add, "--form=one.a", "--min-size=5", "--use=one.b")
    before = file.read_text()
    assert (
        "cycle" in command(*add, "--form=one.b", "--min-size=9", "--use=one.a", status=1)["error"]
    )
    assert file.read_text() == before
    command("routes", "check", "--strict")
    (row,) = command("routes", "list", "--form=gpu.a", "--arch=cpu")["records"]
    assert (row["use"], row["hash"]) == ("torch", None)
    explain = ["routes", "explain", "--arch=cpu", "--size=5"]
    assert command(*explain, "--form=one.a")["served_by"] == "one.b"
    for words, text in [
        ([*explain, "--form=one.a"], " of one.b\n  chunk=16384\n  by way of "),
        ([*explain, "--form=gpu.a"], "runs torch\n"),
        (["routes", "list", "--form=gpu.a"], "use=torch"),
    ]:
        assert cli.main(words) == 0
        assert text in capsys.readouterr().out
