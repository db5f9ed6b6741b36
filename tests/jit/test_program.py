"""What a program's hash covers."""

import os
import re
import shutil

import pytest
from support import FORMS, FWD_ROW

from cake_jit import RouteError, settings
from cake_jit.jit.family_file import read_family
from cake_jit.jit.program import Program


@pytest.fixture
def templates(tmp_path, monkeypatch):
    shutil.copytree(settings.TEMPLATES, tmp_path / "templates")
    monkeypatch.setattr(settings, "TEMPLATES", tmp_path / "templates")
    return tmp_path / "templates"


def hashes(templates):
    """The hashes of the CUDA program, the CPU program and their binding."""
    family = read_family(templates / "gated_act")
    cuda, cpu = (Program(family, FWD_ROW.name, backend, {}, {}) for backend in ("cuda", "cpu"))
    return [cuda.hash, cpu.hash, cpu.units("cpu")[0].hash]


def test_paths_and_time_stamps_do_not_count(templates):
    for file in templates.rglob("*"):
        os.utime(file, (0, 0))
    assert hashes(templates)[0] == FWD_ROW.program("sm_90a").hash
    assert re.fullmatch("[0-9a-f]{20}", hashes(templates)[0])


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("common/base.h", [True, True, True]),
        ("common/binding/cuda_driver.h", [True, True, True]),  # at second hand
        ("common/ptx.cuh", [True, False, False]),
        ("common/activations.h", [True, True, False]),
        ("gated_act/kernel_cpu.cc", [False, True, False]),
        ("gated_act/family.toml", [False, False, False]),
    ],
)
def test_one_backdated_byte_changes_what_includes_it(templates, file, changed):
    before, path = hashes(templates), templates / file
    stamp = path.stat().st_mtime_ns
    path.write_bytes(path.read_bytes()[:-1] + b" ")
    os.utime(path, ns=(stamp, stamp))
    assert [a != b for a, b in zip(before, hashes(templates), strict=True)] == changed


def test_forms_and_params_count_but_share_a_binding():
    programs = [form.program("sm_90a", tile_rows=rows) for form in FORMS for rows in (32, 64)]
    assert len({program.hash for program in programs}) == 12
    assert len({program.units("sm_90a")[0] for program in programs}) == 1
    assert FWD_ROW.program("sm_90a", tile_rows=32).hash == FWD_ROW.program("sm_90a").hash


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "format version 2"),
        ('default = "bf16"', 'default = "fp4"', "include its default"),
        ('["bf16",', """["bf16", '"; int x; //',""", "letters, digits and underscores"),
        ("dtype =", "tile_rows =", "tile_rows names more than one"),
        ("dtype =", "size =", "cannot be named size"),
        ("binding =", "bindings =", "did you mean 'binding'"),
        ('"kernel.cu"', '"../../kernel.cu"', "which is not there"),
    ],
)
def test_a_bad_family_file_is_named(templates, old, new, words):
    file = templates / "gated_act/family.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(RouteError, match=f"family.toml.*{words}"):
        hashes(templates)
