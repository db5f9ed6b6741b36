import json

import pytest
from processes import CLI, SIX_FORMS, cli, run
from support import BWD_ROW, FWD_ROW

import cake_jit
from cake_jit.routing.devices import gpu_name, target_of
from cake_jit.tuning import ledger


def test_json(device):
    arguments = ["--form", FWD_ROW.name, "--shape", "256x512", "--rounds", 3, "--device", device]
    (result,) = json.loads(run(*CLI, "bench", *arguments, "--json").stdout)["results"]
    assert (result["operation"], result["workload"]) == (FWD_ROW.name, "256x512")
    target = target_of(device)
    model = gpu_name(target) or None
    route = cake_jit.route(FWD_ROW.name, target.arch, 256 * 512, device=model, rows=256)
    assert result["hash"] == route.program.hash
    assert result["bytes"] == 256 * 512 * (4 + 1 + 1 / 32)
    assert ledger.read(ledger.default_path())[-1].to_json() == result


def test_against_an_earlier_ledger(tmp_path):
    file = tmp_path / "earlier.jsonl"
    arguments = ["bench", f"--form={FWD_ROW.name}", "--shape=64x64", "--rounds=3", "--device=cpu"]
    cli(*arguments, "--ledger", file)
    (real,) = ledger.read(file)
    for changes, status, words in [
        ({"microseconds": 1e9}, 0, "earlier.jsonl: 0"),
        ({"microseconds": 1e-3}, 1, "REGRESSION"),
        ({"microseconds": 1e-3, "options": {"dtype": "bf16"}}, 1, "REGRESSION"),  # had fewer
        ({"options": {"dtype": "bf16", "gated": False}}, 1, "has no measurement"),
        ({"hardware": "another"}, 1, "has no measurement of these workloads"),
    ]:
        file.write_text(json.dumps(real.to_json() | changes))
        result = cli(*arguments, "--against", file, status=status)
        assert words in result.stdout + result.stderr


@pytest.mark.parametrize(("command", "key"), [("bench", "results"), ("tune", "forms")])
@pytest.mark.slow
def test_a_shape_goes_to_the_forms_with_as_many_sizes(tmp_path, command, key):
    norm, linear = "rms_norm.fwd", "reproducible_linear.narrow"
    arguments = [command, "--form", norm, "--form", linear, "--device=cpu", "--json"]
    arguments += ["--file", tmp_path / "routes.toml"] if command == "tune" else ["--rounds=1"]

    def measured(*shapes):
        found = json.loads(cli(*arguments, *(f"--shape={each}" for each in shapes)).stdout)[key]
        rows = [row for each in found for row in each.get("shapes", [each])]
        return {(row["operation"], row["workload"]) for row in rows}

    assert measured("4x64") == {(norm, "4x64")}
    assert measured("4x64", "2x8x64") == {(norm, "4x64"), (linear, "2x8x64")}
    assert "shape must be" in cli(*arguments, "--shape=2x2x2x2", status=1).stderr


def test_table():
    arguments = ["--form", SIX_FORMS, "--shape", "32x64", "--rounds", 1, "--device", "cpu"]
    lines = cli("bench", *arguments).stdout.splitlines()
    assert len(lines) == 2 + 6
    assert all("32x64" in line and line.endswith("%") for line in lines[2:])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--shape", "big"], 2, "must be like 4096x7168"),
        (["--form", BWD_ROW.name, "--shape", "4x33"], 1, "K a multiple of 32"),
        (["--form", "mxfp8_fwd_rwo"], 1, "did you mean"),
        (["--op", "rms_nrom"], 1, "did you mean 'rms_norm'"),
        (["--family", "rms_nrom"], 1, "did you mean 'rms_norm'"),
        (["--op", "rms_norm", "--shape", "4"], 1, "shape must be like 262144x128"),
        (["--op", "rms_norm", "--option", "dtype=fp16"], 1, "--option is for forms"),
        (["--device", "tpu"], 1, "device must be"),
        (
            [f"--form={FWD_ROW.name}", "--device=cpu", "--shape=2000000000x2000000000"],
            1,
            "does not fit in memory",
        ),
    ],
)
def test_errors_are_one_line(arguments, status, words):
    result = cli("bench", *arguments, "--json", status=status)
    assert words in json.loads(result.stdout)["error"]
    assert words in result.stderr
    assert "Traceback" not in result.stderr
