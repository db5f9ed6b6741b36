"""`cake-jit tune --shared`, with a scripted clock."""

import json
import signal
import tomllib

import pytest
import scaled
from scaled import FALLBACK, record, write

from cake_jit import cli
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger, race
from cake_jit.tuning.evidence import Evidence
from cake_jit.tuning.timer import Timing

BOTH = ["scaled.fwd", "scaled.bwd"]
# Each form has its own favourite, and 4096 is the best for the two together.
TIMES = {"scaled.fwd": {1024: 60, 4096: 70}, "scaled.bwd": {1024: 120, 4096: 80}}


@pytest.fixture
def file(tmp_path):
    return scaled.make(tmp_path)


@pytest.fixture
def tune(file, monkeypatch, capsys):
    def run(*arguments, times=TIMES, forms="scaled.?wd", status=0):
        def clock(programs, *_):
            found = [times.get(p.form, {}).get(p.params["chunk"], 100) for p in programs]
            return Timing(50, 0), [Timing(time, 0.001) for time in found]

        monkeypatch.setattr(race, "race", clock)
        command = ["tune", "--shared", f"--form={forms}", "--device=cpu", f"--file={file}"]
        assert cli.main([*command, "--shape=64", *arguments]) == status
        return capsys.readouterr().out

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


def chunks(file, size=64, **options):
    return [Table([file]).spans(f, "cpu", options).at(size).params["chunk"] for f in BOTH]


def tables(file):
    return tomllib.loads(file.read_text())["route"][1:]


def test_one_record_has_the_params_that_are_best_together(tune, file):
    (outcome,) = json.loads(tune("--json", "--all-sizes", "--all-options"))["forms"]
    assert tables(file) == [{"form": BOTH, "arch": "cpu", "min_size": 1, "params": {"chunk": 4096}}]
    assert outcome["form"] == BOTH
    assert [(m.operation, m.microseconds) for m in ledger.read(ledger.beside(file))] == [
        ("scaled.fwd", 70),
        ("scaled.bwd", 80),
    ]
    table = Table([file])
    assert [Evidence(table).status(table.records(f)[-1], "cpu") for f in BOTH] == ["measured"] * 2
    assert "no record changed" in tune("--all-sizes", "--all-options")


def test_a_glob_for_the_same_forms_is_retuned_as_it_is_spelt(tune, file):
    write(file, FALLBACK, record("scaled.?wd", "min_size = 8  # mine"))
    assert "replaced, in whole or in part" in tune("--all-options")
    assert [chunks(file, size) for size in (63, 64, 65)] == [[1024] * 2, [4096] * 2, [1024] * 2]
    assert {each["form"] for each in tables(file)} == {"scaled.?wd"}
    assert "# mine" in file.read_text()


def test_separate_routes_that_are_faster_are_kept(tune, file):
    write(file, FALLBACK, record(BOTH[0], "min_size = 8"), record(BOTH[1], "min_size = 8", 4096))
    before = file.read_text()
    assert "no record changed" in tune()
    assert file.read_text() == before
    tune(times={form: {16384: 50} for form in BOTH})
    assert [chunks(file, size) for size in (64, 65)] == [[16384] * 2, [1024, 4096]]


def test_when_holds_the_options_on_which_all_agree(tune, file):
    assert "scaled.bwd width=2" in tune("--option=width=1,2", forms="scaled.*")
    (table,) = tables(file)
    assert (table["form"], table["when"]) == ([*BOTH, "scaled.plain"], {"negate": False})
    assert (chunks(file, width=2), chunks(file, negate=True)) == ([4096] * 2, [16384] * 2)


def test_params_that_one_form_cannot_take_are_not_tried(tune, file):
    rule = '[cpu.rules]\n"not for bwd" = "kind == 0 or chunk != 4096"\n'
    scaled.edit(file.with_name("family.toml"), "[cpu.params]", f"{rule}[cpu.params]")
    tune()
    assert chunks(file) == [1024] * 2


def test_a_record_of_one_form_that_cannot_be_outranked_is_named(tune, file):
    before = write(file, FALLBACK, record("scaled.bwd", "min_size = 64")).read_text()
    error = json.loads(tune("--all-options", "--json", status=1))["error"]
    assert "record 2 outranks what tuning found for scaled.bwd at size 64" in error
    assert file.read_text() == before
