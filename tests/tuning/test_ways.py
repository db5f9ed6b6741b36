"""Tolerances, and `bench` and `tune` where PyTorch or another form may serve."""

import json
import math

import pytest
import torch
from ways import family, record, routes

import cake_jit
from cake_jit import cli
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger, race, tune
from cake_jit.tuning.evidence import Evidence
from cake_jit.tuning.timer import Timing

SHAPES = [f"--shape={size}" for size in (64, 256, 1024)]
WITH_TORCH = "torch=lambda: torch.add(y, x, alpha=0.3), reference="


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def file(tmp_path, monkeypatch):
    for name in ("one", "gpu"):
        family(tmp_path / name, "torch = true", cpu=name == "one")
        edit(tmp_path / name / "workloads.py", "reference=", WITH_TORCH)
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(tmp_path / "routes.toml"))
    monkeypatch.setenv("CAKE_JIT_LEDGER", str(tmp_path / "ledger.jsonl"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return routes(tmp_path, record("gpu.*", 'use = "torch"'))


@pytest.fixture
def command(capsys):
    def run(name, *words, form="one.a", status=0):
        assert cli.main([name, f"--form={form}", "--device=cpu", "--json", *words]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def times(monkeypatch):
    """By serving form and size; 100 otherwise."""
    times = {}

    def clock(candidates, workload, *_):
        keys = [(each.form if each else "torch", workload.size) for each in candidates]
        return Timing(50, 0), [Timing(times.get(key, 100), 0.001) for key in keys]

    monkeypatch.setattr(race, "race", clock)
    return times


def serving(file, *sizes):
    return [Table([file]).spans("one.a", "cpu", {}).at(size).form for size in sizes]


def evidence(file, form="one.a"):
    table = Table([file])
    return {
        r.use: Evidence(table).status(r, "cpu") for r in table.records(form) if "cpu" in r.archs
    }


@pytest.mark.parametrize(
    ("dtype", "expected", "written", "tolerance", "accepted"),
    [
        (torch.float32, [3, 4], [3, 4.04], 0.01, True),
        (torch.float32, [3, 4], [3, 4.06], 0.01, False),
        (torch.float32, [0, 0], [0, 0], 0.01, True),
        (torch.float32, [0, 0], [0, 1e-30], 0.01, False),
        (torch.float32, [3, 0], [3], 9, False),
        (torch.float32, [3, math.nan], [3, math.nan], 9, False),
        (torch.float32, [3, math.inf], [3, math.inf], 0.01, True),
        (torch.float32, [3, math.inf], [4, math.inf], 0.01, False),
        (torch.float32, [3, math.inf], [3, 3], 9, False),
        (torch.float32, [], [], 0.01, True),
        *((each, [3, 4], [3, 4], 0.01, True) for each in (torch.float8_e4m3fn, torch.uint8)),
        *((each, [1, 0], [1], 1e30, False) for each in (torch.float8_e4m3fn, torch.bool)),
        *((each, [1, 0], [1], 1e30, False) for each in (torch.uint8, torch.int32, torch.int64)),
    ],
)
def test_a_tolerance(monkeypatch, dtype, expected, written, tolerance, accepted):
    def binding(out):
        out[: len(written)] = torch.tensor(written).to(dtype)

    monkeypatch.setattr(race, "bind", lambda *_: binding)
    expected = torch.tensor(expected, dtype=torch.float64)
    workload = cake_jit.Workload(2, [], [expected.to(dtype)], list, tolerance)
    assert race.Judge(workload, [expected]).accepts("program", torch.device("cpu")) == accepted


@pytest.mark.parametrize("tolerance", [-1, math.nan, math.inf, "0"])
def test_a_bad_tolerance(tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        cake_jit.Workload(0, [], [], list, tolerance)


def test_tune_holds_programs_to_the_tolerance_at_every_size(file, command, times, monkeypatch):
    monkeypatch.setattr(tune, "_LARGEST_REFERENCE", 0)
    workloads = file.parent / "one/workloads.py"
    edit(workloads, "[0.3 * x + y]", "[(0.3 * x + y).double() * 1.001], tolerance=0.002")
    assert command("tune", "--shape=64")["forms"][0]["rejected"] == {}
    edit(workloads, "0.002", "0.0005")
    assert "at 64 by more than 0.0005" in command("tune", "--shape=64", status=1)["error"]


def test_torch_wins_and_then_loses(file, command, times):
    times.update({("torch", 64): 50, ("torch", 256): 50})
    (written,) = command("tune", *SHAPES)["forms"][0]["records"]
    assert written == {"min_size": 64, "max_size": 256, "params": {}, "use": "torch"}
    assert serving(file, 63, 64, 256, 257) == ["one.a", "torch", "torch", "one.a"]
    assert evidence(file) == {"": "measured", "torch": "measured"}
    assert command("tune", *SHAPES)["forms"][0]["records"] == []
    times["torch", 256] = 200
    command("tune", *SHAPES)
    assert serving(file, 64, 255, 256) == ["torch", "torch", "one.a"]


def test_torch_with_all_sizes(file, command, times):
    times.update({("torch", 64): 200, ("torch", 256): 50, ("torch", 1024): 50})
    command("tune", *SHAPES, "--all-sizes")
    assert serving(file, 1, 127, 128, 2**40) == ["one.a", "one.a", "torch", "torch"]
    assert command("tune", *SHAPES, "--all-sizes")["forms"][0]["records"] == []


def test_another_form_keeps_the_sizes_that_it_wins(file, command, times):
    routes(file.parent, record("one.a", 'use = "one.b"', min_size=1))
    times.update({("one.b", 64): 50, ("one.b", 256): 50, ("one.a", 1024): 50})
    command("tune", *SHAPES)
    assert serving(file, 64, 256, 1024, 1025) == ["one.b", "one.b", "one.a", "one.b"]


@pytest.mark.parametrize("use", ["torch", "one.b"])
def test_bench_times_what_is_used(file, command, use):
    routes(file.parent, record("one.a", f'use = "{use}"', min_size=1))
    assert evidence(file)[use] == "compiled only"
    (result,) = command("bench", "--shape=64", "--rounds=1")["results"]
    assert (result["operation"], result["implementation"]) == ("one.a", use)
    assert evidence(file) == {"": "compiled only", use: "measured"}
    against = [f"--against={ledger.default_path()}", "--tolerance=100000000"]
    assert "change" in command("bench", "--shape=64", "--rounds=1", *against)["results"][0]
    edit(file.parent / "one/args.h", "#pragma once", "#pragma once\nusing Index = long;")
    assert evidence(file)[use] == ("measured" if use == "torch" else "stale")


def test_a_form_with_no_kernel(file, command):
    quick = "--shape=64", "--rounds=1"
    results = command("bench", *quick, "--form=gpu.*")["results"]
    assert [each["operation"] for each in results] == ["one.a"]
    assert command("bench", *quick, form="gpu.a")["results"][0]["implementation"] == "torch"
    assert "gpu has no cpu kernel" in command("tune", form="gpu.a", status=1)["error"]


@pytest.mark.parametrize(
    ("name", "old", "new", "use", "words"),
    [
        ("workloads.py", WITH_TORCH, "reference=", "torch", "its workload has no `torch`"),
        ("workloads.py", "torch.add", "torch.nothing", "torch", "`torch` raised AttributeError"),
        ("family.toml", "torch = true", "", "one.b", "must say `torch = true`"),
    ],
)
def test_a_mistake_is_named(file, command, name, old, new, use, words):
    routes(file.parent, record("one.a", f'use = "{use}"', min_size=1))
    edit(file.parent / "one" / name, old, new)
    assert words in command("tune", "--shape=64", status=1)["error"]
