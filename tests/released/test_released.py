"""What was written against a release keeps working. Each fixture was made by the release itself."""

import json
import re
import shutil
import sys

import pytest
import torch
from processes import cli, run
from released.exported import EveryOp, inputs
from released.surface import surface
from support import FIXTURES, ROOT


def by_value(lines):
    """An option or a param may gain values, so each of its values becomes a line."""
    found = set()
    for line in lines:
        choice = re.fullmatch(r"(.*): \[(.*)\](, by default .*)", line)
        found |= (
            {f"{choice[1]}: {v}{choice[3]}" for v in choice[2].split(", ")} if choice else {line}
        )
    return found


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("surface_v*.json")), ids=lambda f: f.stem)
def test_names_arguments_schemas_flags_and_forms_stay(file):
    released, present = json.loads(file.read_text()), surface()
    source = "".join(each.read_text() for each in ROOT.glob("cake_jit/**/*.py"))
    present["variables"] = set(re.findall(r"CAKE_JIT_[A-Z_]+", source))
    lost = {kind: by_value(each) - by_value(present[kind]) for kind, each in released.items()}
    assert lost == {kind: set() for kind in released}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_exported_program_runs_and_trains():
    model = EveryOp()
    expected = model(*inputs(9))  # which also registers the ops
    stored = torch.export.load(FIXTURES / "exported_v1.pt2").module()
    found = stored(*inputs(9))
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(results[0], [module.norm, module.square])
        for results, module in [(found, stored), (expected, model)]
    )
    torch.testing.assert_close(*gradients)


def test_a_users_own_family_builds_runs_and_is_tuned(device, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "family_v1/axpy", tmp_path / "axpy")
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(folder / "routes.toml"))
    assert run(sys.executable, folder / "main.py", device).stdout.count("equal to") == 2
    tuned = cli("tune", "--form=axpy*", "--shape=5000", f"--device={device}", "--json")
    assert [each["form"] for each in json.loads(tuned.stdout)["forms"]] == ["axpy.f32"]
