"""`cake-jit tune`, on real programs with a scripted clock."""

import dataclasses
import functools
import json
import signal
import tomllib

import pytest
from support import FWD_ROW

from cake_jit import cli
from cake_jit.families.gated_act import workloads as gated_act
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger, race
from cake_jit.tuning.timer import Timing

SHAPES = [f"--shape={rows}x64" for rows in (1, 2, 4, 8)]


class Clock:
    """Times are 100 unless `faster` has (tile_cols, size)."""

    def __init__(self):
        self.faster, self.races, self.interrupt_at = {}, 0, None

    def __call__(self, programs, workload, device, rounds):
        self.races += 1
        if self.races == self.interrupt_at:
            raise KeyboardInterrupt
        times = [self.faster.get((p.params["tile_cols"], workload.size), 100) for p in programs]
        return Timing(50, 0), [Timing(time, 0.001) for time in times]


@functools.cache
def hard_cases(form, device, make=gated_act.hard_cases, **options):
    """Every run checks its programs on the real ones, whose references are computed once."""
    cases = make(form, device, **options)
    return [dataclasses.replace(each, reference=functools.cache(each.reference)) for each in cases]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(gated_act, "hard_cases", hard_cases)
    monkeypatch.setattr(race, "race", clock := Clock())
    monkeypatch.setattr(gated_act, "candidates", lambda *_: [{"tile_cols": n} for n in (32, 64)])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return clock


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mine.toml"


@pytest.fixture
def tune(file, capsys):
    def run(*arguments, status=0):
        command = ["tune", "--form=mxfp8_fwd_row", "--device=cpu", f"--file={file}", "--json"]
        assert cli.main([*command, *SHAPES, *arguments]) == status
        return json.loads(capsys.readouterr().out)

    return run


def tiles(file, *sizes):
    spans = Table([file]).spans(FWD_ROW.name, "cpu", {})
    return [spans.at(size).params["tile_cols"] for size in sizes]


def test_what_lies_beside_the_route_file_is_kept(clock, tune, file):
    clock.faster = {(32, 64): 80}
    ledger.beside(file).write_text('{"prompt": "Hello"}\n')
    assert "keeps the measurements of mine.toml in" in tune(status=1)["error"]
    assert not file.exists()

    ledger.beside(file).unlink()
    tune()
    history = ledger.beside(file).read_text()
    tune()
    assert ledger.beside(file).read_text().startswith(history)
    assert len(ledger.read(ledger.beside(file))) == 2 * len(SHAPES)


def test_records_are_few_bounded_and_stable(clock, tune, file, tmp_path):
    clock.faster = {(32, 64): 80, (64, 64): 80.2, (64, 128): 80, (64, 256): 99, (32, 512): 70}
    assert len(tune(f"--ledger={tmp_path}/log")["forms"][0]["records"]) == 2
    assert tiles(file, 64, 100, 128, 512) == [64, 64, 64, 32]
    assert tiles(file, 63, 129, 256, 513) == [2048] * 4
    defaults = FWD_ROW.program("cpu").options
    assert [each["when"] for each in tomllib.loads(file.read_text())["route"]] == [defaults] * 2
    assert [each.microseconds for each in ledger.read(ledger.beside(file))] == [80.2, 80, 100, 70]

    (standing,) = ledger.standings(m for m in ledger.read(tmp_path / "log") if m.size == 512)
    assert (standing.record.microseconds, standing.displaced.microseconds) == (70, 100)

    before = file.read_text()
    clock.faster[32, 128] = 79.5
    assert tune()["forms"][0]["records"] == []
    assert file.read_text() == before
    assert sorted(path.name for path in file.parent.iterdir()) == ["log", "mine.jsonl", "mine.toml"]


def test_nothing_is_written_for_a_gain_within_noise(clock, tune, file):
    clock.faster = {(32, 64): 99}
    tune()
    assert list(file.parent.iterdir()) == []


def test_a_later_run_trims_its_own_records_and_keeps_the_rest(clock, tune, file):
    mine = (
        f'# mine\nversion = 1\n\n[[route]]\nform = "{FWD_ROW.name}"\narch = "cpu"\nmin_size = 200\n'
    )
    file.write_text(mine := mine + "params = { tile_cols = 128 }\n")
    clock.faster = {(64, size): 80 for size in (64, 128, 256, 512)}
    tune()
    file.write_text(file.read_text().replace("min_size = 64", "min_size = 64  # a note"))
    clock.faster[32, 128] = 40
    (replaced,) = tune()["forms"][0]["replaced"]
    assert "tile_cols = 64" in replaced
    assert tiles(file, 63, 64, 128, 129, 256, 512, 513) == [2048, 64, 32, 64, 64, 64, 128]
    assert file.read_text().startswith(mine)
    assert "# a note" in file.read_text()


def test_all_sizes(clock, tune, file):
    clock.faster = {(32, 64): 80, (32, 128): 80, (64, 256): 80, (64, 512): 80}
    tune("--all-sizes")
    assert tiles(file, 0, 255, 256, 2**40) == [32, 32, 64, 64]
    assert "max_size" not in file.read_text()
    assert tune("--all-sizes")["forms"][0]["records"] == []


def test_an_interrupted_run_resumes(clock, tune, file):
    clock.faster, clock.interrupt_at = {(32, 64): 80}, 7
    assert tune(status=130) == {"error": "interrupted"}
    assert not file.exists()
    assert tune()["finished"]
    assert clock.races == 4 + 4 + 1 + 1  # heats, finals, a rematch, and the one interrupted
    assert tiles(file, 64) == [32]


def test_any_budget_gets_there_in_the_end(clock, tune, file):
    clock.faster = {(32, 64): 80}
    runs = next(n for n in range(1, 30) if tune("--form=mxfp8_fwd_col", "--budget=0s")["finished"])
    assert (runs, clock.races) == (20, 18)  # a step a run, and none twice
    assert file.read_text().count("[[route]]") == 2
