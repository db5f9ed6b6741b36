"""`cake-jit routes`"""

import json
import re

import pytest
import torch
from processes import CLI, cli, entries, finish, start
from support import FIXTURES, FWD_ROW, SHIPPED

from cake_jit.cli import main
from cake_jit.ops.workload import spell_shape
from cake_jit.routing.table import Table
from cake_jit.tuning.subject import Subject

ADD = ("routes", "add", "--form=mxfp8_fwd_row", "--arch=cpu")


def test_add_makes_a_file_whose_record_reaches_prewarm(tmp_path, quick_cache):
    output = cli(*ADD, "--min-size=2^20", "--param", "tile_cols=64", cwd=tmp_path).stdout
    file = tmp_path / "cake_jit_routes.toml"
    assert f"export CAKE_JIT_ROUTES={file}" in output
    cli("cache", "prune", "--max-size=0")
    cli("prewarm", "--arch=cpu", "--form=mxfp8_fwd_row", env={"CAKE_JIT_ROUTES": file})
    expected = {SHIPPED.spans(FWD_ROW.name, "cpu", {}).at(0).program.hash}
    expected.add(FWD_ROW.program("cpu", tile_cols=64).hash)
    assert {folder.parent.name for folder in entries(quick_cache)} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_add_keeps_comments_encoding_mode_and_links(tmp_path, encoding):
    real, link = tmp_path / "real.toml", tmp_path / "link.toml"
    before = (FIXTURES / "routes_v1.toml").read_text().replace("\n", "\r\n").encode(encoding)
    real.write_bytes(before)
    real.chmod(0o640)
    link.symlink_to(real)
    cli(*ADD, "--when", "dtype=bf16", env={"CAKE_JIT_ROUTES": link})
    assert real.read_bytes().startswith(before)
    assert real.read_text(encoding).count("\n") == real.read_bytes().decode(encoding).count("\r\n")
    assert (real.stat().st_mode & 0o777, link.is_symlink()) == (0o640, True)
    assert Table([link]).spans(FWD_ROW.name, "cpu", {}).at(0).source.endswith("record 3")
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_adds_at_the_same_time_lose_nothing(tmp_path):
    env = {"CAKE_JIT_ROUTES": tmp_path / "new folder"}
    for process in [start(*CLI, *ADD, f"--min-size={n}", env=env) for n in range(6)]:
        finish(process)
    assert Table([tmp_path / "new folder"]).spans(FWD_ROW.name, "cpu", {}).starts == [*range(6)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--form=mxfp8_bwd_both", "--arch=cpu"], "record 2 and .*record 3 both route"),
        (["--form=*mxfp8_fwd_col", "--arch=8.0", "--param", "tile_rows=8"], "impossible params"),
        (
            ["--form=*mxfp8_fwd_col", "--arch=8.0", "--param", "tile_row=8"],
            "did you mean 'tile_rows'",
        ),
        (["--form=*mxfp8_fwd_col", "--arch=cpu", "--param", "tile_rows=32}\n#"], "must be one of"),
        (["--form=*fwd*", "--arch=cpu"], "must name one form"),
        (["--form=*mxfp8_fwd_col", "--arch=cpu", "--min-size=9", "--max-size=8"], "below min_size"),
    ],
)
def test_a_refused_record_changes_nothing(tmp_path, arguments, words):
    before = (FIXTURES / "routes_v1.toml").read_bytes()
    (tmp_path / "mine.toml").write_bytes(before)
    message = cli("routes", "add", *arguments, "--file", tmp_path / "mine.toml", status=1).stderr
    assert re.search(words, message), message
    assert (tmp_path / "mine.toml").read_bytes() == before


def test_list():
    rows = json.loads(cli("routes", "list", "--arch=10.7", "--json").stdout)["records"]
    assert {row["arch"] for row in rows} == {"sm_107a", "cuda"}
    assert {row["evidence"] for row in rows if row["arch"] == "sm_107a"} == {"compiled only"}
    first = next(row for row in rows if row["form"] == FWD_ROW.name)
    assert first["hash"] == FWD_ROW.program("sm_107a", **first["params"]).hash
    assert first["hash"] in cli("routes", "list").stdout


@pytest.mark.parametrize("family", sorted({form.partition(".")[0] for form in SHIPPED.forms()}))
def test_explain_takes_a_shape_as_bench_does(family, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    form = SHIPPED.matching(f"{family}.*")[0]
    subject = Subject(SHIPPED.family_of(form), form, torch.device("cpu"))
    shape = (3, 64, 128, 32)[: len(subject.shapes()[0])]
    given = [f"--form={form}", "--arch=9.0", f"--shape={spell_shape(shape)}", "--json"]
    assert main(["routes", "explain", *given]) == 0
    explained = json.loads(capsys.readouterr().out)
    assert explained["size"] == subject.workload(shape).size


def test_explain():
    env = {"CAKE_JIT_ROUTES": FIXTURES / "routes_v1.toml"}
    explain = ["routes", "explain", "--form=mxfp8_fwd_row", "--arch=8.9"]
    result = json.loads(cli(*explain, "--shape=4096x2048", "--json", env=env).stdout)
    verdicts = [row["verdict"] for row in result["records"]]
    assert verdicts == [
        "size is above its max_size",
        "only when skip_padding=true",
        "chosen",
        "an earlier one admits the call",
    ]
    assert result["hash"] == result["records"][2]["hash"]
    assert (
        "routes_v1.toml, record 1"
        in cli(*explain, "--size=2^21", env=env).stdout.split("chosen")[1].splitlines()[0]
    )


def test_check(tmp_path):
    assert (
        "3 valid records in 1 files"
        in cli("routes", "check", "--strict", FIXTURES / "routes_v1.toml").stdout
    )
    (tmp_path / "bad.toml").write_text("version = 1\n[route]\n")
    assert "double brackets" in cli("routes", "check", tmp_path, status=1).stderr
