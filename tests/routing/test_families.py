"""A user's own family, outside the package."""

import json
import shutil
import sys

import pytest
import torch
from processes import cli, entries, run
from support import ROOT

import cake_jit
from cake_jit.routing.devices import target_of
from cake_jit.routing.table import Table
from cake_jit.tuning.bench import subject_of


@pytest.fixture
def axpy(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "scripts/examples/axpy", tmp_path / "my kernels/axpy")
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(folder / "routes.toml"))
    return folder


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def tune(device, *arguments, **keywords):
    return cli(
        "tune",
        "--form=axpy*",
        "--shape=5000",
        f"--device={device}",
        "--json",
        *arguments,
        **keywords,
    )


@pytest.mark.slow
def test_it_is_prewarmed_run_and_pruned_like_any_other(axpy, device, empty_cache):
    cli("prewarm", "--arch", target_of(device).arch, "--form=axpy.*")
    output = run(sys.executable, axpy / "main.py", device, env={"CAKE_JIT_NO_COMPILE": 1}).stdout
    assert output.count("equal to") == 2
    built = entries(empty_cache)
    cli("cache", "prune", "--unused")
    assert entries(empty_cache) == built
    cli("cache", "prune", "--unused", env={"CAKE_JIT_ROUTES": None})
    assert entries(empty_cache) == []


def test_its_binding_validates(axpy, device):
    x = torch.ones(8, device=device)
    with pytest.raises(ValueError, match="out must not overlap x"):
        cake_jit.load("axpy.f32", device, 8)(1.0, x, x, x)


def test_tuned_records_go_stale_when_the_kernel_changes(axpy, device):
    (form,) = json.loads(tune(device, "--all-sizes").stdout)["forms"]
    assert (form["candidates"], len(form["records"])) == (11 if device.type == "cuda" else 2, 1)
    assert "# the family's folder" in (axpy / "routes.toml").read_text()

    def evidence():
        rows = json.loads(cli("routes", "list", "--form=axpy*", "--json").stdout)["records"]
        return rows[-1]["evidence"]

    assert evidence() == "measured"
    cli("routes", "check", "--strict")
    edit(axpy / "args.h", "#pragma once", "#pragma once  // an upgrade")
    edit(axpy / "binding.cc", "CAKE_EXPORT_BINDING", "using Added = int;\nCAKE_EXPORT_BINDING")
    assert evidence() == "measured"
    edit(axpy / "args.h", "// an upgrade", "\nusing Index = long;")
    assert evidence() == "stale"
    rows = json.loads(cli("routes", "check", "--json").stdout)["records"]
    assert rows[-1]["evidence"] == "stale"
    assert "stale; its kernel has changed" in cli("routes", "check", "--strict", status=1).stdout


@pytest.mark.parametrize(
    ("sabotage", "words"),
    [
        ("if (config::chunk == 1024 && i == 77) continue;", "differs from the reference at 5000"),
        ("static_assert(config::chunk != 1024);", "does not compile"),
    ],
)
def test_tune_rejects_a_wrong_candidate(axpy, sabotage, words):
    edit(axpy / "kernel_cpu.cc", "args.out[i] =", f"{sabotage} args.out[i] =")
    (form,) = json.loads(tune("cpu", "--all-sizes").stdout)["forms"]
    (reason,) = form["rejected"].values()
    assert words in reason
    assert form["records"][0]["params"] == {}


def test_tune_stops_if_the_routed_program_is_wrong(axpy):
    edit(axpy / "kernel_cpu.cc", "+ args.y[i]", "- args.y[i]")
    before = (axpy / "routes.toml").read_text()
    assert "the routed program of axpy.f32" in tune("cpu", status=1).stderr
    assert (axpy / "routes.toml").read_text() == before


def test_a_mended_workload_is_checked_afresh(axpy):
    edit(axpy / "workloads.py", "[0.3 * x", "[0.4 * x")
    assert "differs from the reference" in tune("cpu", status=1).stderr
    edit(axpy / "workloads.py", "[0.4 * x", "[0.3 * x")
    tune("cpu")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("import torch", "import torch torch", "loading it raised SyntaxError"),
        ("def shapes", "def shape", "`shapes` is not defined"),
        ("[(1 << 14,), (1 << 24,)]", "[]", "at least one shape"),
        ("[(1 << 14,), (1 << 24,)]", "[1, 2]", "a list of tuples"),
        ("return cake_jit", "cake_jit", "must return a cake_jit.Workload"),
        ("torch.randn", "torch.nothing", "`workload` raised AttributeError"),
        ("[0.3 * x + y]", "0.3 * x + y", "`reference` must return a list"),
    ],
)
def test_a_mistake_in_the_workloads_is_named(axpy, old, new, words):
    edit(axpy / "workloads.py", old, new)
    with pytest.raises(cake_jit.RouteError, match=f"workloads.py of .*{words}"):
        subject = subject_of("axpy.f32", torch.device("cpu"))
        subject.reference(subject.workload(subject.shapes()[0]))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("routes.toml", '["cuda", "cpu"]', '"cuda"', "no record routes axpy.f32 on cpu"),
        ("family.toml", "kernel.cu", "other.cu", "'other.cu', which is not there"),
    ],
)
def test_check_and_doctor_find_a_broken_family(axpy, name, old, new, words):
    edit(axpy / name, old, new)
    assert words in cli("routes", "check", status=1).stderr
    assert words in cli("doctor", status=1).stdout


def test_routes_add_refuses_what_does_not_compile(axpy):
    edit(
        axpy / "kernel_cpu.cc",
        "args.out[i] =",
        "static_assert(config::chunk != 1024); args.out[i] =",
    )
    before = (axpy / "routes.toml").read_text()
    add = [
        "routes",
        "add",
        "--form=axpy.f32",
        "--arch=cpu",
        "--min-size=9",
        "--param",
        "chunk=1024",
    ]
    assert "was not added: building axpy.f32" in cli(*add, status=1).stderr
    assert (axpy / "routes.toml").read_text() == before


def test_a_family_may_have_one_backend(axpy):
    text = (axpy / "family.toml").read_text()
    (axpy / "family.toml").write_text(text[: text.index("[cuda]")] + text[text.index("[cpu]") :])
    record = 'form = "axpy.f32"\narch = "cpu"\nparams = {}'
    (axpy / "routes.toml").write_text(f'version = 1\ntemplates = "."\n[[route]]\n{record}')
    cli("prewarm", "--arch=9.0", "--form=axpy*", "--form=mxfp8_fwd_row")
    assert (
        "no record routes axpy.f32 on sm_90a"
        in cli("prewarm", "--arch=9.0", "--form=axpy*", status=1).stderr
    )


@pytest.mark.parametrize("name", ["gated_act", "common", "my-kernel"])
def test_a_bad_family_name(axpy, name):
    with pytest.raises(cake_jit.RouteError, match=f"'{name}' (is taken|must be made of letters)"):
        Table([axpy.rename(axpy.with_name(name)) / "routes.toml"])


@pytest.mark.parametrize(
    "rule", ["__import__('os')", "threads.real", "9 ** 9", "nothing > 1", "1 +"]
)
def test_a_rule_is_only_arithmetic(axpy, rule):
    edit(axpy / "family.toml", "threads * per_thread <= 2048", rule)
    with pytest.raises(cake_jit.RouteError, match=r"family\.toml: the rule"):
        Table([axpy / "routes.toml"])
