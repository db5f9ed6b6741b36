"""`cake-jit tune --all-options`, and tuning beside shared records, with a scripted clock."""

import dataclasses
import json
import signal

import pytest
import scaled
from scaled import FALLBACK, record, write

from cake_jit import cli, settings
from cake_jit.routing import catalog
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger, race
from cake_jit.tuning.evidence import Evidence
from cake_jit.tuning.timer import Timing

ALL = ("--all-options", "--all-sizes")


@pytest.fixture
def file(tmp_path):
    return scaled.make(tmp_path)


@pytest.fixture
def tune(file, monkeypatch, capsys):
    def run(best, *arguments, status=0):
        def clock(programs, *_):
            times = [80 if each.params["chunk"] == best else 100 for each in programs]
            return Timing(50, 0), [Timing(time, 0.001) for time in times]

        monkeypatch.setattr(race, "race", clock)
        command = ["tune", "--form=scaled.fwd", "--device=cpu", "--shape=64", f"--file={file}"]
        assert cli.main([*command, "--json", *arguments]) == status
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


def chunk(file, size=64, form="scaled.fwd", **options):
    return Table([file]).spans(form, "cpu", options).at(size).params["chunk"]


def tuned(file):
    records = Table([file]).records("scaled.fwd")
    return [(r.when, r.params.get("chunk")) for r in records if not r.shared_by]


def test_when_holds_only_the_given_options(tune, file):
    before = file.read_text()
    tune(4096, *ALL)
    tune(1024, *ALL)
    assert tuned(file) == [({}, 1024)]
    tune(4096, *ALL, "--option=negate=true")
    assert (chunk(file, width=2), chunk(file, width=2, negate=True)) == (1024, 4096)
    assert {json.dumps(when) for when, _ in tuned(file)} == {"{}", '{"negate": true}'}
    assert tune(1024, *ALL)["forms"][0]["records"] == []
    assert file.read_text().startswith(before)


def test_a_form_without_the_option_is_tuned_once(tune):
    forms = tune(1024, *ALL, "--form=scaled.plain", "--option=negate=false,true")["forms"]
    assert [each["when"] for each in forms] == [{"negate": False}, {"negate": True}, {}]


@pytest.mark.parametrize("form", ["scaled.*", "scaled.f*", ["scaled.fwd"]])
@pytest.mark.parametrize("when", ["", "when = { negate = false, width = 1 }"])
@pytest.mark.parametrize("flags", [ALL, ALL[1:]])
def test_a_shared_record_is_outranked_and_kept(tune, file, form, when, flags):
    before = write(file, FALLBACK, record(form, f"min_size = 8\n{when}")).read_text()
    assert tune(4096, *flags)["forms"][0]["replaced"] == []
    assert [chunk(file, size) for size in (1, 9, 64, 2**40)] == [4096] * 4
    assert file.read_text().startswith(before)


@pytest.mark.parametrize("flags", [ALL, ALL[:1]])
def test_a_record_that_cannot_be_outranked_is_named(tune, file, flags):
    before = write(file, FALLBACK, record("scaled.*", "min_size = 64")).read_text()
    error = tune(4096, *flags, status=1)["error"]
    assert "record 2 outranks what tuning found for scaled.fwd at size 64; take that" in error
    assert file.read_text() == before


def test_shared_records_of_a_shipped_file_are_outranked(tune, file, monkeypatch):
    monkeypatch.setattr(settings, "ROUTES", file.parent)
    monkeypatch.setattr(catalog, "shipped_families", lambda: ["scaled"])
    family = catalog.read_family(file.parent)
    monkeypatch.setattr(catalog, "read_family", lambda _: family)
    shipped = file.rename(file.with_name("scaled.toml"))
    tune(4096, *ALL, f"--file={shipped}")
    assert (chunk(shipped), chunk(shipped, form="scaled.bwd")) == (4096, 16384)


def test_records_of_other_options_hide_none_of_its_own(tune, file, caplog, capsys):
    others = [
        record("scaled.fwd", f"min_size = 8\nwhen = {{ width = 2, negate = {each} }}", 16384)
        for each in ("true", "false")
    ]
    write(file, FALLBACK, record("scaled.fwd", "min_size = 8"), *others)
    tune(4096, "--all-options")
    assert [chunk(file, size) for size in (8, 63, 64, 65)] == [1024, 1024, 4096, 1024]
    assert "outrank those for width=2 negate=true" in caplog.text


def test_params_keep_the_rules_under_every_option(tune, file):
    rules = (
        '[cpu.rules]\n"too small" = "chunk >= 1024 * width"\n"no" = "not negate or width == 1"\n'
    )
    scaled.edit(file.with_name("family.toml"), "[cpu.params]", f"{rules}[cpu.params]")
    assert tune(1024, "--all-options")["forms"][0]["candidates"] == 2
    assert tune(1024, *ALL, "--option=width=1")["forms"][0]["candidates"] == 3
    tune(1024, *ALL)  # whose routed params are now 1024, which width=2 passes over
    assert ({}, 1024) in tuned(file)
    assert chunk(file, width=2) == 16384


def test_evidence_comes_from_any_options_that_a_record_admits(tune, file):
    tune(1024, "--option=negate=true")
    (taken,) = ledger.read(ledger.beside(file))

    def status(when, **changes):
        routes = Table([write(file, record("scaled.*", when))])
        evidence = Evidence(routes, [dataclasses.replace(taken, **changes)])
        return evidence.status(routes.records("scaled.fwd")[0], "cpu")

    assert status("") == status("when = { width = 1 }") == "measured"
    assert status("", hash="0" * 20) == status("", kernel_hash="") == "measured"
    assert status("", hash="0" * 20, kernel_hash="") == status("", options={}) == "stale"
    assert status("when = { negate = false }") == "compiled only"
    assert status("", options={"width": 3}) == "compiled only"
