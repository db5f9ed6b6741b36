"""Records whose form is a glob or a list."""

import json

import pytest
import scaled
from processes import cli
from scaled import FALLBACK, record, write

from cake_jit import RouteError
from cake_jit.routing.table import Table


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(file := scaled.make(tmp_path)))
    return file


def chunks(file, size=0):
    forms = ["scaled.fwd", "scaled.bwd", "scaled.plain"]
    return [Table([file]).spans(form, "cpu", {}).at(size).params["chunk"] for form in forms]


@pytest.mark.parametrize("form", ["scaled.?wd", "scaled.[fb]wd", ["scaled.fwd", "scaled.*wd"]])
def test_it_stands_for_each_form(file, form):
    write(file, FALLBACK, record(form, "min_size = 8"))
    assert (chunks(file, 7), chunks(file, 8)) == ([16384] * 3, [1024, 1024, 16384])


def test_a_form_that_lacks_an_option_is_judged_by_its_default(file):
    on = record("scaled.*", "when = { negate = true }", 4096)
    write(file, FALLBACK, on)
    assert chunks(file) == [16384] * 3
    assert Table([file]).spans("scaled.fwd", "cpu", {"negate": True}).at(0).params["chunk"] == 4096
    write(file, FALLBACK, on, record("scaled.*", "when = { negate = false }"))
    assert chunks(file) == [1024] * 3
    cli("routes", "check")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (record(["scaled.fwd", "scaled.plian*"]), "unknown form .* did you mean 'scaled.plain'"),
        (record("scald.*"), "unknown form 'scald"),
        (record("*.fwd"), "must begin with its family's name"),
        (record(["scaled.fwd", "gated_act.*"]), "one family, got scaled and gated_act"),
        (record([]), "must be a name, a glob or a list"),
        (record([1]), "must be a name, a glob or a list"),
        (record("scaled.plain", "when = { negate = false }"), "plain has no option 'negate'"),
        (record("scaled.*", "when = { negat = false }"), "did you mean 'negate'"),
        (record("scaled.b*"), "both route scaled.bwd on cpu"),
        (
            'form = "scaled.*"\narch = 9.0\nparams = { threads = 512, per_thread = 8 }',
            "impossible params for scaled.fwd",
        ),
    ],
)
def test_a_bad_one(file, text, words):
    with pytest.raises(RouteError, match=f"record 2.*{words}"):
        Table([write(file, FALLBACK, text)])


def test_one_that_no_form_admits(file):
    scaled.edit(file.with_name("family.toml"), "default = 1 }", 'default = 1, forms = "plain" }')
    with pytest.raises(RouteError, match="none of its forms has all of the options negate, width"):
        Table([write(file, record("scaled.*", "when = { negate = true, width = 2 }"))])


def test_add_list_and_explain(file):
    before = file.read_text()
    added = cli("routes", "add", "--form=scaled.bwd", "--arch=cpu", "--min-size=8").stdout
    assert "record 2" in added and file.read_text().startswith(before)
    listing = ["routes", "list", "--form=scaled.*", "--arch=cpu"]
    rows = json.loads(cli(*listing, "--json").stdout)["records"]
    assert [row["shared_by"] for row in rows] == [["scaled.*"], ["scaled.*"], [], ["scaled.*"]]
    assert cli(*listing).stdout.count("record 1 (shared)") == 3
    explained = cli("routes", "explain", "--form=scaled.bwd", "--arch=cpu", "--size=1").stdout
    assert "record 1, for scaled.*" in explained.split("chosen")[1]
