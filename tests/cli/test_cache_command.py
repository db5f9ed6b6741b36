"""`cake-jit cache`"""

import json
import os
import shutil
import signal
import time

import pytest
from processes import (
    CLI,
    ONE_CALL,
    PREWARM_ONE,
    cli,
    entries,
    finish,
    forked,
    is_running,
    start,
    wait_until,
)
from support import FORMS, FWD_ROW, assert_same, normals

import cake_jit
from cake_jit.cli import units
from cake_jit.jit import cache

DAY = 86400


@pytest.fixture
def filled(empty_cache, shared_cache, monkeypatch):
    """The binding, three routed kernels and one that no route uses, a day apart, oldest first."""
    programs = [cake_jit.route(form.name, "cpu", 0).program for form in FORMS[:3]]
    programs.append(FWD_ROW.program("cpu", tile_cols=32))
    with monkeypatch.context() as patch:
        patch.setenv("CAKE_JIT_CACHE_DIR", str(shared_cache))
        built = cache.obtain([programs[0].units("cpu")[0], *(p.units("cpu")[1] for p in programs)])
    copies = [empty_cache.joinpath(*entry.folder.parts[-3:]) for entry in built]
    for days, entry, copy in zip((5, 4, 3, 2, 1), built, copies, strict=True):
        shutil.copytree(entry.folder, copy)
        for file in copy.rglob("*"):
            os.utime(file, (time.time() - days * DAY,) * 2)
    return copies


def prune(*arguments):
    return json.loads(cli("cache", "prune", *arguments, "--json").stdout)


def left(filled):
    return [index for index, folder in enumerate(filled) if folder.exists()]


def test_path_and_list(filled, empty_cache):
    assert cli("cache", "path").stdout == f"{empty_cache}\n"
    listed = json.loads(cli("--json", "cache", "list").stdout)["entries"]
    assert sorted(entry["path"] for entry in listed) == sorted(map(str, filled))
    text = cli("cache", "list").stdout
    assert text.count(FWD_ROW.name) == 2
    assert " 5d " in text
    assert "5 entries" in text


def test_commands_on_a_cache_that_is_not_there_create_nothing(empty_cache):
    for action in ("list", "verify", "prune", "path"):
        cli("cache", action)
    assert not empty_cache.exists()


def test_verify_names_each_corrupt_entry(filled):
    (filled[2] / "kernel.so").write_bytes(b"")
    result = json.loads(cli("cache", "verify", "--json", status=1).stdout)
    assert result["corrupt"] == [
        {"path": str(filled[2]), "reason": "kernel.so does not match the manifest"}
    ]


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ([], [0, 1, 2, 3, 4]),
        (["--older-than", "3.5d"], [2, 3, 4]),
        (["--unused"], [0, 1, 2, 3]),
        (["--max-size", "0"], []),
        (["--max-size", "1G"], [0, 1, 2, 3, 4]),
        (["--max-size", "0", "--dry-run"], [0, 1, 2, 3, 4]),
    ],
)
def test_prune(filled, arguments, kept):
    prune(*arguments)
    assert left(filled) == kept
    assert [folder.parent.exists() for folder in filled] == [folder.exists() for folder in filled]


def test_prune_by_size_takes_the_longest_unread_kernel_first(filled):
    total = prune("--max-size", 0, "--dry-run")["bytes"]
    os.utime(filled[1] / "kernel.so", (time.time(), 0))
    prune("--max-size", total - 1)
    assert left(filled) == [0, 1, 3, 4]


def test_loading_counts_as_use_but_verifying_does_not(filled):
    if os.statvfs(filled[0]).f_flag & os.ST_NOATIME:
        pytest.skip("this file system records no reads")
    cli("cache", "verify")
    forked(ONE_CALL)
    prune("--older-than", "1h")
    assert left(filled) == [0, 1]


def test_a_users_route_keeps_its_program(filled, tmp_path, monkeypatch):
    record = f'form = "{FWD_ROW.name}"\narch = "cpu"\nmin_size = 9\nparams = {{ tile_cols = 32 }}'
    (tmp_path / "mine.toml").write_text(f"version = 1\n[[route]]\n{record}")
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(tmp_path / "mine.toml"))
    assert prune("--unused")["removed"] == []


def test_prune_never_deletes_what_it_did_not_write(filled, empty_cache, tmp_path):
    outside = shutil.copytree(filled[1], tmp_path.joinpath("elsewhere", *filled[1].parts[-3:]))
    (empty_cache / "sm_90a").symlink_to(outside.parents[1])
    names = [
        "notes.txt",
        "tmp/build-1/x",
        "logs/mine.log",
        "cpu/README",
        "corrupt/x/y",
        "locks/a.lock",
    ]
    mine = [empty_cache / name for name in names]
    mine += [filled[1] / "notes.txt", filled[2].parent / "notes.txt", filled[3] / "src/mine.py"]
    mine += [empty_cache / "cpu" / ("a" * 20) / ("b" * 12) / "data.bin"]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
        os.utime(file, (0, 0))
    (filled[3] / "manifest.json").unlink()
    (filled[4] / "manifest.json").write_text('{"version": 2}')

    result = prune("--max-size", 0, "--older-than", "0s", "--unused")
    assert left(filled) == [1, 3, 4]
    assert len(result["spared"]) == 3
    assert all(file.read_text() == "mine" for file in mine)
    assert (outside / "kernel.so").exists()


@pytest.mark.parametrize("name", ["manifest.json", "kernel.so"])
def test_prune_removes_corrupt_entries_but_no_lock(quick_cache, name):
    unit = FWD_ROW.program("cpu").units("cpu")[1]
    for _ in range(2):
        (cache.obtain([unit])[0].folder / name).write_text("")
    assert [each["reason"] for each in prune()["removed"]] == ["corrupt"] * 2
    assert [file.suffix for file in quick_cache.rglob("*") if file.is_file()] == [".lock"]


def test_prune_spares_a_live_builder_and_clears_up_after_a_dead_one(quick_cache, compiler):
    compiler.hold()
    live, dead = (
        start(*CLI, *PREWARM_ONE),
        start(*CLI, "prewarm", "--arch=cpu", "--form=mxfp8_fwd_col"),
    )
    wait_until(lambda: len(compiler.pids) == 2)
    dead.kill()
    finish(dead, -signal.SIGKILL)
    assert [each["reason"] for each in prune("--max-size", 0)["removed"]] == [
        "left by a killed process"
    ]
    compiler.release()
    finish(live)
    wait_until(lambda: not any(map(is_running, compiler.pids)))
    assert len(entries(quick_cache)) == 1
    assert not list((quick_cache / "tmp").iterdir())


def test_a_running_server_keeps_working_after_a_prune(filled):
    x, _ = normals(40, 64)
    FWD_ROW.call(x, None)
    prune("--max-size", 0)
    assert_same(FWD_ROW.call(x[:9], None), FWD_ROW.expected(x[:9], None))


def test_sizes_and_ages_as_people_type_them():
    sizes = {"0": 0, "10k": 10240, "1.5 GiB": 3 << 29, "2MB": 2_000_000, "1Gi": 1 << 30, "7b": 7}
    assert {text: units.parse_size(text) for text in sizes} == sizes
    ages = {"10s": 10, "45m": 2700, "12 hours": 43200, "30D": 30 * DAY, "1 week": 7 * DAY}
    assert {text: units.parse_duration(text) for text in ages} == ages
    assert "must be like 30d" in cli("cache", "prune", "--older-than", "30", status=2).stderr
    assert "must be like 500M" in cli("cache", "prune", "--max-size=-1", status=2).stderr
