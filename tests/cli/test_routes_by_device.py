"""`cake-jit routes`, with records for a GPU model or for some rows."""

import dataclasses
import json
import shutil
import tomllib

import pytest
from processes import cli
from routing.pretend import H100, H200
from support import FIXTURES

from cake_jit.routing.editor import editing
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger
from cake_jit.tuning.evidence import Evidence

FORM, FILE = "rms_norm.fwd", FIXTURES / "routes_v2.toml"
ADD = ("routes", "add", "--form=gated_mlp.down", "--use=torch")


@pytest.fixture
def file(tmp_path):
    return shutil.copy(FIXTURES / "routes_v1.toml", tmp_path / "mine.toml")


def test_add_raises_the_version_only_for_a_new_key(file, tmp_path):
    before = file.read_text()
    for each in (file, tmp_path / "new.toml"):
        cli(*ADD, "--arch=9.0", "--file", each)
        assert tomllib.loads(each.read_text())["version"] == 1
    cli(*ADD, "--arch=9.0", "--file", file, "--device=H200", "--min-rows=2", "--max-rows=2^10")
    assert file.read_text().startswith(before.replace("version = 1\n", "version = 2\n"))
    added = tomllib.loads(file.read_text())["route"][-1]
    assert (added["device"], added["min_rows"], added["max_rows"]) == ("H200", 2, "2^10")


def test_a_device_stays_text(file):
    name = 'H200" # \\ \N{GRINNING FACE}'
    cli(*ADD, "--arch=9.0", "--file", file, f"--device={name}")
    assert tomllib.loads(file.read_text())["route"][-1]["device"] == name
    with editing(file) as draft:
        draft.change({3}, [])
        draft.save()
    assert "\\" not in file.read_text()  # as it would be if taken for a comment


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--arch=9.0", "--device="], "--device must be text"),
        (["--arch=9.0", "--device=cuda:0"], "names a GPU model"),
        (["--arch=9.0,cpu", "--device=H200"], "a record for cpu cannot have one"),
        (["--arch=9.0", "--max-rows=few"], "--max-rows must be a whole number"),
        (["--arch=9.0", "--min-rows=9", "--max-rows=8"], "max_rows 8 is below min_rows 9"),
    ],
)
def test_a_bad_scope_writes_nothing(file, arguments, words):
    before = file.read_text()
    assert words in cli(*ADD, "--file", file, *arguments, status=1).stderr
    assert file.read_text() == before


def test_list_shows_devices_and_rows():
    command, env = ("routes", "list", f"--form={FORM}"), {"CAKE_JIT_ROUTES": FILE}
    rows = json.loads(cli(*command, "--json", env=env).stdout)["records"][:3]
    found = [(each["device"], each["min_rows"], each["max_rows"]) for each in rows]
    assert found == [(None, 0, None), (None, 0, 64), ("H200", 1024, None)]
    lines = cli(*command, env=env).stdout.splitlines()
    assert "rows 0..64" in lines[2]
    assert "sm_90a (H200)" in lines[3]


@pytest.mark.parametrize(
    ("arguments", "verdicts"),
    [
        (["--size=4096"], ["no --rows is given", "no --rows is given", "chosen"]),
        (["--shape=2048x4096"], ["no --device is given", "rows are outside its bounds", "chosen"]),
        (["--shape=2048x4096", f"--device={H100}"], ["it is for another device"]),
        (["--size=4096", "--rows=2^11", f"--device={H200}"], ["chosen"]),
        (["--shape=8x4096"], ["rows are outside its bounds", "chosen"]),
    ],
)
def test_explain_says_why_a_scope_is_passed_over(arguments, verdicts):
    command = ("routes", "explain", f"--form={FORM}", "--arch=9.0", "--json", *arguments)
    found = json.loads(cli(*command, env={"CAKE_JIT_ROUTES": FILE}).stdout)
    assert [each["verdict"] for each in found["records"]][: len(verdicts)] == verdicts
    (chosen,) = (each for each in found["records"] if each["verdict"] == "chosen")
    assert chosen["source"] == found["source"]


@pytest.mark.parametrize(
    ("hardware", "rows", "status"),
    [
        (H200, 1024, "measured"),
        (H100, 1024, "compiled only"),
        (H200, 1023, "compiled only"),
        (H200, None, "compiled only"),
    ],
)
def test_evidence_is_of_the_records_device_and_rows(tmp_path, hardware, rows, status):
    table = Table([FILE])
    record = table.user_records(FORM)[2]
    program = record.program(table.family_of(FORM), "sm_90a")
    line = dataclasses.replace(
        ledger.read(FIXTURES / "ledger_v2.jsonl")[0],
        operation=FORM,
        arch="sm_90a",
        hardware=hardware,
        rows=rows,
        options=program.options,
        params=program.params,
        hash=program.hash,
    )
    ledger.append(tmp_path / "log", [line])
    assert Evidence(table, ledger.read(tmp_path / "log")).status(record, "sm_90a") == status
