"""Drawn shapes, and tuning on them for a GPU model and for decode, with a scripted clock."""

import json
import math
import signal
import tomllib

import pytest
import scaled
import torch
from routing.pretend import H100, H200, hoppers
from support import SHIPPED

from cake_jit import cli
from cake_jit.ops.shapes import INTERMEDIATE, Draw, octave_of
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger, race, timer
from cake_jit.tuning.evidence import Evidence
from cake_jit.tuning.subject import Subject
from cake_jit.tuning.timer import Timing
from cake_jit.tuning.tune import Tuner

FORM = "scaled.fwd"
# Its tensors stay on the CPU. Widths are in two octaves, and 500 rows are prefill.
WORKLOADS = """
import torch, cake_jit

def shapes(form, device):
    return [(500, 64)]

def drawn_shapes(form, draw):
    if draw.held_out:
        return [(draw.multiple * n, 48) for n in (1, 2, 3)]
    return [(rows, width) for rows in (5, 500) for width in (40, 60, 80, 120)]

def workload(form, shape, device, **options):
    x = torch.ones(4)
    return cake_jit.Workload(shape[1], [0.3, x, x], [x.clone()], lambda: [x], rows=shape[0])

def candidates(form, device, size):
    return [{"per_thread": each} for each in (1, 2, 8)]
"""


@pytest.mark.parametrize("multiple", [1, 16])
def test_24_ragged_shapes_are_held_out(multiple):
    shapes = Draw(True, multiple).by_elements(INTERMEDIATE)
    assert shapes == Draw(True, multiple).by_elements(INTERMEDIATE)
    assert len(set(shapes)) == 24
    assert all(2**24 < math.prod(each) <= 2**28 for each in shapes)
    assert math.gcd(*(rows for rows, _ in shapes)) == multiple
    assert len({width for _, width in shapes}) >= 10


def test_tuning_has_two_shapes_an_octave_and_one_is_padded():
    shapes = Draw().by_elements(INTERMEDIATE, 2**22)
    octaves = [octave_of(math.prod(each))[1] for each in shapes]
    assert octaves == [2**power for power in range(23, 29) for _ in range(2)]
    assert all(rows % 16 == 0 for rows, _ in shapes[::2])
    assert any(rows % 2 for rows, _ in shapes[1::2])


@pytest.mark.parametrize("form", SHIPPED.forms())
def test_no_form_is_tuned_on_a_held_out_shape(form):
    subject = Subject(SHIPPED.family_of(form), form, torch.device("cuda", 0))
    tuned = subject.shapes(for_tuning=True)
    held_out = subject.drawn_shapes(Draw(True)) + subject.drawn_shapes(Draw(True, 16))
    assert set(tuned).isdisjoint(held_out)
    assert bool(held_out) == subject.tunes_on_a_draw
    assert all(each[0] * max(each[1:]) <= 2**28 for each in held_out)


@pytest.fixture
def file(tmp_path, monkeypatch):
    file = scaled.make(tmp_path)
    file.with_name("workloads.py").write_text(WORKLOADS)
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(file))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    hoppers(monkeypatch, H100, H200)
    return file


@pytest.fixture
def tune(file, monkeypatch, capsys):
    """`time` takes per_thread, whose default is 4, the rows and the width."""
    monkeypatch.setattr(Tuner, "_build_and_check", lambda *_: {})
    monkeypatch.setattr(race.Judge, "accepts", lambda *_: True)

    def run(time, *arguments, gpu=0, status=0):
        def clock(programs, workload, *_):
            times = [time(p.params["per_thread"], workload.rows, workload.size) for p in programs]
            return Timing(50, 0), [Timing(each, 0.001) for each in times]

        monkeypatch.setattr(race, "race", clock)
        command = ["tune", f"--form={FORM}", f"--device=cuda:{gpu}", "--all-options", "--json"]
        assert cli.main([*command, *arguments]) == status
        return json.loads(capsys.readouterr().out)

    return run


def favouring(prefill, decode=None):
    return lambda n, rows, _: 80 if n == (prefill if rows > 128 else decode or prefill) else 100


def written(file):
    tables = tomllib.loads(file.read_text())["route"][1:]
    assert all((each.pop("form"), each.pop("arch")) == (FORM, "sm_90a") for each in tables)
    return [each | each.pop("params") for each in tables]


def test_an_octave_gets_the_params_whose_worst_case_is_best(tune, file):
    """1 is best at one width and on average, and 2 at the other."""
    times = {1: {40: 40, 60: 99}, 2: {40: 70, 60: 70}, 8: {40: 50, 60: 85}}
    tune(lambda n, _, width: times.get(n, {}).get(width, 100))
    assert written(file) == [{"min_size": 33, "max_size": 64, "per_thread": 8}]


def test_given_shapes_keep_their_own_sizes_and_need_no_rows(tune, file):
    tune(favouring(1), "--shape=5x40")
    assert written(file) == [{"min_size": 40, "max_size": 40, "per_thread": 1}]


def test_rows_are_bounded_only_where_decode_has_another_winner(tune, file):
    tune(favouring(1), "--all-sizes")
    assert written(file) == [{"per_thread": 1}]
    assert tomllib.loads(file.read_text())["version"] == 1

    outcomes = tune(favouring(1, decode=2), "--all-sizes")["forms"]
    assert [(each["max_rows"], len(each["records"])) for each in outcomes] == [(None, 0), (128, 1)]
    assert written(file) == [{"per_thread": 1}, {"max_rows": 128, "per_thread": 2}]
    assert tomllib.loads(file.read_text())["version"] == 2

    tune(favouring(8), "--all-sizes", "--shape=7x50")
    assert written(file) == [{"per_thread": 1}, {"max_rows": 128, "per_thread": 8}]


def test_decode_keeps_its_winner_when_prefill_changes(tune, file):
    tune(favouring(1, decode=4), "--all-sizes")
    assert written(file) == [{"per_thread": 1}, {"max_rows": 128}]


def test_a_devices_records_leave_the_general_ones_alone(tune, file):
    tune(favouring(1), "--all-sizes")
    general = written(file)
    tune(favouring(1), "--all-sizes", "--for-device", gpu=1)
    assert written(file) == general

    tune(favouring(2), "--for-device", gpu=1)
    own = {"device": "H200", "min_size": 33, "max_size": 128}
    assert written(file) == [*general, own | {"per_thread": 2}]
    table = Table([file])
    assert Evidence(table).status(table.records(FORM)[-1], "sm_90a") == "measured"
    assert {each.hardware for each in ledger.read(ledger.beside(file))} == {H100, H200}

    tune(favouring(8), gpu=1)  # by default, those that serve this GPU are the ones retuned
    assert written(file) == [*general, own | {"per_thread": 8}]
    tune(favouring(2), "--all-sizes")
    assert written(file) == [own | {"per_thread": 8}, {"per_thread": 2}]


def test_a_devices_record_that_hides_a_narrower_when_is_reported(tune, file, caplog):
    narrow = f'form = "{FORM}"\narch = "sm_90a"\nwhen = {{ width = 2 }}\nparams = {{}}'
    scaled.write(file, scaled.FALLBACK, narrow)
    tune(favouring(1), "--for-device=H100")
    assert "outrank those for width=2" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--for-device=H20"], "must match this GPU's name, 'NVIDIA H200'"),
        (["--for-device="], "--for-device must be text"),
        (["--for-device", "--device=cpu"], "this run is on the CPU"),
    ],
)
def test_a_device_that_is_not_this_one_is_refused(tune, file, arguments, words):
    assert words in tune(favouring(1), *arguments, gpu=1, status=1)["error"]
    assert written(file) == []


def test_bench_reports_the_worst_held_out_shape(file, monkeypatch, capsys):
    scaled.write(file, scaled.FALLBACK, scaled.record(FORM, "max_rows = 16"))
    times = iter([10, 40, 20] * 2)
    monkeypatch.setattr(race, "call_of", lambda *_: None)
    monkeypatch.setattr(
        timer, "time_with_floor", lambda *_: (Timing(8, 0), [Timing(next(times), 0)])
    )
    command = ["bench", f"--form={FORM}", "--device=cpu", "--held-out"]
    assert cli.main([*command, "16", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [each["params"]["chunk"] for each in found["results"]] == [1024, 16384, 16384]
    (worst,) = found["worst"]
    assert (worst["workload"], worst["share_of_floor"], worst["shapes"]) == ("32x48", 0.2, 3)
    assert cli.main(command) == 0
    assert "at worst 20.0% of the floor, at 2x48" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--form=rms_norm.fwd", "--shape=4x4"], "takes no --shape or --op"),
        (["--form=cross_entropy.finish"], "none of the chosen forms has `drawn_shapes`"),
    ],
)
def test_held_out_needs_forms_with_a_draw(file, capsys, arguments, words):
    assert cli.main(["bench", "--held-out", "--device=cpu", *arguments]) == 1
    assert words in capsys.readouterr().err
