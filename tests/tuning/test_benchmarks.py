"""What a workload states for `bench`, its peers, and the benchmarks of the public ops."""

import importlib.util
import json
import shutil

import pytest
import torch
from processes import cli
from support import ROOT, needs
from torch.utils._pytree import tree_leaves

import cake_jit
from cake_jit.ops.workload import normals
from cake_jit.routing.table import current_table
from cake_jit.tuning import ledger, race
from cake_jit.tuning.op_bench import OpSubject
from cake_jit.tuning.peers import Peers
from cake_jit.tuning.subject import benchmarks_of

CPU = torch.device("cpu")
FAMILIES = {each.name: each for each in map(current_table().family_of, current_table().forms())}
BENCHMARKS = [each for family in FAMILIES.values() for each in benchmarks_of(family)]


def small(benchmark):
    _, *rest = benchmark.shapes[0]
    return (4, *[128] * len(rest))


def named(op, **options):
    plain = (each for each in BENCHMARKS if each.op is op and not each.case)
    return next(each for each in plain if each.options == options)


def test_every_public_op_has_a_benchmark():
    public = [getattr(cake_jit, name) for name in cake_jit.__all__]
    ops = {each for each in public if each.__module__.startswith("cake_jit.families")}
    assert ops - {cake_jit.TokenStats} == {each.op for each in BENCHMARKS}


@pytest.mark.parametrize("case", BENCHMARKS, ids=lambda each: each.op.__name__)
def test_a_benchmark_runs(case, device, monkeypatch):
    monkeypatch.setattr("cake_jit.tuning.timer._CPU_FLUSH_BYTES", 1)
    for each in case.passes:
        subject = OpSubject(case, each, device)
        *theirs, ours = subject.bench(small(case), 1, Peers(["eager"]))
        assert (ours.operation, ours.options["pass"]) == (case.op.__name__, each)
        assert len(theirs) == ("eager" in case.peers)
        assert (ours.peak_bytes is None) == (device.type == "cpu")
    if eager := case.peers.get("eager"):
        inputs = case.inputs(normals(device, torch.bfloat16), *small(case))
        results = case.op(**inputs, **case.options), eager(*inputs.values())
        ours, theirs = (tree_leaves(each)[0].float() for each in results)
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize(
    ("pass_", "activations", "weights", "flops"),
    [("forward", 2, 1, 1), ("backward", 3, 2, 2), ("forward+backward", 4, 2, 3)],
)
def test_the_bytes_and_flops_of_each_pass(pass_, activations, weights, flops):
    (ours,) = OpSubject(named(cake_jit.gated_mlp), pass_, CPU).bench((4, 64, 32), 1, Peers())
    assert ours.bytes == 2 * (activations * 4 * 64 + weights * 3 * 64 * 32)
    assert ours.flops == flops * 6 * 4 * 64 * 32


@pytest.mark.gpu
def test_the_memory_of_an_op():
    subject = OpSubject(named(cake_jit.cross_entropy), "forward+backward", torch.device("cuda", 0))
    (ours,) = subject.bench((256, 4096), 1, Peers())
    assert 0 < ours.held_bytes < 256 * 4096 * 2 <= ours.peak_bytes < 256 * 4096 * 4


def test_a_workloads_peers_and_flops(tmp_path):
    folder = shutil.copytree(ROOT / "scripts/examples/axpy", tmp_path / "axpy")
    more = """flops=2 * x.numel(), peers={
        "mine": lambda alpha, own_x, own_y: 1 / (own_x is not x and own_x.equal(x)),
        "missing": lambda *_: __import__("no_such_library"),
        "unchosen": print,
    }, reference="""
    workloads = folder / "workloads.py"
    workloads.write_text(workloads.read_text().replace("reference=", more))
    command = ["bench", "--family=axpy", "--shape=64", "--rounds=1", "--device=cpu"]
    command += ["--peer=m*", "--peer=typo", "--ledger", tmp_path / "l.jsonl"]
    environment = {"CAKE_JIT_ROUTES": folder / "routes.toml"}

    result = cli(*command, "--json", env=environment)
    ours, peer = json.loads(result.stdout)["results"]
    assert (ours["flops"], ours["implementation"], peer["implementation"]) == (
        128,
        "cake_jit",
        "mine",
    )
    assert peer["speedup"] == pytest.approx(peer["microseconds"] / ours["microseconds"], abs=1e-4)
    assert [each.to_json() for each in ledger.read(tmp_path / "l.jsonl")] == [peer, ours]
    assert list(json.loads(result.stdout)["peers_left_out"]) == ["missing"]
    assert "peer missing: ModuleNotFoundError" in result.stderr
    assert "has a peer that matches 'typo'" in result.stderr

    *_, our_row, peers_row = cli(*command, env=environment).stdout.splitlines()
    assert our_row.endswith("TFLOP/s")
    assert "(mine)" in peers_row


@pytest.mark.slow
def test_a_compiled_peer():
    needs(importlib.util.find_spec("torchao"), "torchao")
    if torch.__version__ < "2.13":
        pytest.skip("Inductor cannot compile torchao's MXFP8 for the CPU in this torch")
    command = ["--form=gated_act.mxfp8_fwd_row", "--shape=128x128", "--rounds=1", "--device=cpu"]
    results = json.loads(cli("bench", *command, "--peer=torchao*", "--json").stdout)["results"]
    assert [each["implementation"] for each in results] == ["cake_jit", "torchao compiled"]


@pytest.mark.parametrize("tolerance", [0, 1e-6])
@pytest.mark.parametrize("is_an_input_too", [False, True])
def test_an_output_that_is_also_read(monkeypatch, tolerance, is_an_input_too):
    x = torch.arange(8.0)
    inputs = [x] if is_an_input_too else []
    workload = cake_jit.Workload(8, inputs, [x], lambda: [2 * x], tolerance, in_place=[x])
    assert workload.bytes_moved == 2 * x.nbytes
    monkeypatch.setattr(race, "bind", lambda factor, _: lambda *args: args[-1].mul_(factor))
    judge = race.Judge(workload, workload.reference())
    assert [judge.accepts(factor, CPU) for factor in (2, 3, 2, 1)] == [True, False, True, False]


@pytest.mark.parametrize(
    "field", [{"flops": -1}, {"flops": 1.5}, {"peers": {"a": 1}}, {"in_place": [torch.ones(1)]}]
)
def test_a_bad_field_is_named(field):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(field))} must be"):
        cake_jit.Workload(1, [], [torch.ones(1)], list, **field)
