"""Options that only some of a family's forms have."""

import json

import pytest
import scaled
import torch
from processes import cli

import cake_jit
from cake_jit.jit.family_file import read_family
from cake_jit.routing.selection import select


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(file := scaled.make(tmp_path)))
    return file.parent


def test_a_form_without_it_sees_only_the_default(folder):
    scaled.edit(folder / "family.toml", "threads * per_thread <= 2048", "not negate")
    program = cake_jit.route("scaled.plain", "cpu", 1).program
    assert list(program.family.options_of("scaled.fwd").by_name) == ["negate", "width"]
    assert (program.options, program.constants["negate"]) == ({"width": 1}, False)
    assert b"bool negate = false;" in program.units("cpu")[1].files["config.h"]
    assert program.family.broken_rule("scaled.plain", "cuda", {}) is None


@pytest.mark.parametrize("call", [cake_jit.route, cake_jit.load])
@pytest.mark.parametrize("value", [False, True])
def test_it_is_refused(folder, call, value):
    with pytest.raises(ValueError, match=r"scaled\.plain has no option 'negate'"):
        call("scaled.plain", "cpu", 1, negate=value)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('["*wd"]', '["*wd", "plian*"]', "option negate: unknown form .* did you mean 'plain'"),
        ('["*wd"]', "[]", "the forms of negate must be a name, a glob or a list"),
        ('["*wd"]', "[1]", "the forms of negate must be a name, a glob or a list"),
        ("default = 256", 'default = 256, forms = ["fwd"]', "unknown key 'forms'"),
    ],
)
def test_a_bad_family(folder, old, new, words):
    scaled.edit(folder / "family.toml", old, new)
    with pytest.raises(cake_jit.RouteError, match=words):
        read_family(folder)


def test_it_is_set_for_the_forms_that_have_it(folder):
    (usage := folder / "usage.txt").write_text("scaled.* negate=true")
    expected = [(f"scaled.{name}", {"negate": True}) for name in ("fwd", "bwd")]
    expected.append(("scaled.plain", {}))
    assert select("scaled.*", None, {"negate": True}) == select("*", usage, {}) == expected
    assert "has no option" in cake_jit.is_supported("cpu", "plain", negate=True).reason
    with pytest.raises(ValueError, match="none of the chosen forms has the option 'negate'"):
        select(["plain", "gated_act.*"], None, {"negate": True})
    usage.write_text("scaled.p* negate=true")
    with pytest.raises(ValueError, match=r"line 1: scaled\.plain has no option"):
        select("*", usage, {})


def test_prewarm_record_and_bench(folder, monkeypatch):
    chosen = ["--form=scaled.fwd", "--form=scaled.plain", "--option=negate=false,true"]
    result = json.loads(cli("prewarm", "--arch=cpu", *chosen, "--json").stdout)
    assert len(result["built"] + result["cached"]) == 1 + 3

    monkeypatch.setenv("CAKE_JIT_RECORD", str(folder / "usage.txt"))
    x, y, out = torch.ones(3, 8)
    cake_jit.load("scaled.plain", "cpu", 8)(3.0, x, y, out)
    assert out.unique().tolist() == [4]
    assert (folder / "usage.txt").read_text().endswith("\nscaled.plain width=1\n")

    bench = ["bench", *chosen, "--shape=64", "--rounds=1", "--device=cpu"]
    rows = cli(*bench, f"--ledger={folder}/log").stdout.splitlines()[2:]
    labels = ["scaled.fwd", "scaled.fwd negate=true", "scaled.plain"]
    assert [row[:48] for row in rows] == [f"{label:<35} {64:>12}" for label in labels]
    assert json.loads((folder / "log").read_text().splitlines()[-1])["options"] == {"width": 1}
