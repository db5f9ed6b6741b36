"""Hits: what they need, what they trust and what they refuse."""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import sandbox
from processes import CLI, ONE_CALL, PREWARM_ONE, cli, entries, forked, python, run
from support import FIXTURES, FWD_ROW, ROOT

import cake_jit
from cake_jit.jit import cache, entry, folders

KERNEL = FWD_ROW.program("cpu").units("cpu")[1]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

WATCH = """
import os, sys
seen = []
def watch(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    acts = ("subprocess.", "os.exec", "os.fork", "os.posix", "os.mkdir", "os.rename", "fcntl.")
    if writes or event.startswith(acts):
        seen.append((event, args))
"""


@pytest.fixture(scope="module")
def built_once():
    return cache.obtain([KERNEL])[0].folder


@pytest.fixture
def warm_cache(built_once, quick_cache):
    """Holds a copy of KERNEL's entry, for a test of what becomes of one after its build."""
    shutil.copytree(built_once, quick_cache.joinpath(*built_once.parts[-3:]))
    return quick_cache


def test_import_loads_nothing_and_does_nothing(empty_cache):
    code = """
before = set(sys.modules)
sys.addaudithook(watch)
import cake_jit
assert set(sys.modules) - before == {"cake_jit"}, set(sys.modules) - before
assert not seen, seen
assert "libcuda" not in open("/proc/self/maps").read()
"""
    python(WATCH + code, env={"PYTHONDONTWRITEBYTECODE": 1})


def test_a_hit_takes_no_lock_writes_nothing_and_starts_no_process():
    cli(*PREWARM_ONE)
    code = f"""
import torch, tvm_ffi  # beside a CUDA torch, tvm_ffi's own import runs ldconfig
sys.addaudithook(watch)
{ONE_CALL}
assert not seen, seen
assert "cake_jit.jit.build" not in sys.modules and "torch._dynamo" not in sys.modules
assert not torch.cuda.is_initialized()
"""
    python(WATCH + code, env={"PYTHONDONTWRITEBYTECODE": 1, "CXX": "/missing", "PATH": "/missing"})


@pytest.mark.parametrize("name", ["kernel.so", "manifest.json", "src/config.h"])
@pytest.mark.parametrize("damage", ["halved", "emptied", "deleted"])
def test_a_damaged_entry_is_set_aside_and_rebuilt_once(warm_cache, compiler, caplog, name, damage):
    file = cache.obtain([KERNEL])[0].folder / name
    size = file.stat().st_size
    file.unlink() if damage == "deleted" else os.truncate(file, size // 2 * (damage == "halved"))
    cli("cache", "verify", status=1)
    for _ in range(2):
        cache.obtain([KERNEL])
    assert (len(compiler.pids), file.stat().st_size) == (1, size)
    assert caplog.text.count("ignoring the cache entry") == 1
    assert len(list((warm_cache / "corrupt").iterdir())) == 1


def test_a_call_survives_a_halved_binding(empty_cache, only_the_binding):
    shutil.copytree(only_the_binding, empty_cache)
    (binding,) = empty_cache.rglob("binding.so")
    os.truncate(binding, binding.stat().st_size // 2)
    assert "binding.so does not match the manifest" in forked(ONE_CALL).stderr


def test_a_corrupt_prebuilt_entry_is_left_alone(warm_cache, tmp_path, monkeypatch):
    cache.obtain([KERNEL])[0].binary.write_bytes(b"junk")
    warm_cache.rename(tmp_path / "prebuilt")
    monkeypatch.setenv("CAKE_JIT_PREBUILT", f":{tmp_path}/missing:{tmp_path}/prebuilt")
    assert warm_cache in cache.obtain([KERNEL])[0].folder.parents
    assert (entries(tmp_path / "prebuilt")[0] / "kernel.so").read_bytes() == b"junk"


def test_only_a_change_of_bytes_rebuilds(quick_cache, compiler, tmp_path):
    """Touching the sources and moving them, the cache and the environment does not."""
    before, after = tmp_path / "before", tmp_path / "after"
    for name in ("cake_jit", "csrc_templates", "routes"):
        shutil.copytree(ROOT / name, before / name)
    cli(*PREWARM_ONE, cwd=before, env={"CAKE_JIT_CACHE_DIR": before / "cache"})
    before.rename(after)
    for file in after.rglob("*"):
        os.utime(file)
    (after / "venv").symlink_to(sys.prefix)
    moved = after / "venv" / Path(sys.executable).relative_to(sys.prefix)
    there = {"cwd": after, "env": {"CAKE_JIT_CACHE_DIR": after / "cache"}}
    run(moved, "-c", ONE_CALL, **there)
    assert len(compiler.pids) == 1

    header = after / "csrc_templates/common/cpu_parallel.h"
    header.write_bytes(header.read_bytes().replace(b"// The", b"// the", 1))
    os.utime(header, (0, 0))
    cli(*PREWARM_ONE, **there)
    assert len(compiler.pids) == 2


@pytest.mark.slow
def test_built_as_root_and_used_read_only_by_a_user_with_no_home(quick_cache, only_the_binding):
    run(*CLI, *PREWARM_ONE, umask=0o022)
    shutil.copytree(only_the_binding / "host", quick_cache / "host")
    as_nobody = [*sandbox.command("--image", quick_cache), sys.executable, "-c"]
    miss = ONE_CALL + "cake_jit.load('gated_act.mxfp8_fwd_col', 'cpu', 1)"
    for env in (
        {"CAKE_JIT_PREBUILT": quick_cache, "CAKE_JIT_CACHE_DIR": None},
        {"CAKE_JIT_PREBUILT": None, "CAKE_JIT_CACHE_DIR": quick_cache},
    ):
        message = run(*as_nobody, miss, env=env, status=1).stderr
        assert "line 5, in <module>" in message  # the hit, before it, worked
        assert "BuildError" in message
        assert "set CAKE_JIT_CACHE_DIR" in message


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o700), (0o002, 0o775), (0o000, 0o775)])
def test_modes_follow_the_umask_but_never_let_everyone_write(quick_cache, umask, mode):
    run(*CLI, *PREWARM_ONE, umask=umask)
    for path in [quick_cache, quick_cache / "cpu", *(quick_cache / "cpu").rglob("*")]:
        executable = path.is_dir() or path.suffix == ".so"
        assert stat.S_IMODE(path.stat().st_mode) == (mode if executable else mode & 0o666), path


@pytest.mark.slow
def test_a_noexec_mount_is_named_and_nothing_is_rebuilt(quick_cache, compiler):
    quick_cache.mkdir()
    thrice = '"$0" -c "$1"; "$0" -c "$1"; "$0" -m cake_jit doctor'
    command = [*sandbox.command("--noexec", quick_cache), "sh", "-c", thrice, sys.executable]
    result = run(*command, ONE_CALL, status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stderr.count("is on a file system mounted noexec") == 2
    assert "mounted noexec" in result.stdout
    assert len(compiler.pids) == 1


@pytest.mark.parametrize("mode", [0o777, 0o1777])
def test_a_folder_open_to_all_gets_a_private_subfolder(quick_cache, monkeypatch, mode):
    quick_cache.mkdir()
    quick_cache.chmod(mode)
    (built,) = cache.obtain([KERNEL])
    assert os.listdir(quick_cache) == [f"user-{os.geteuid()}"]
    monkeypatch.setenv("CAKE_JIT_PREBUILT", str(quick_cache))
    monkeypatch.setenv("CAKE_JIT_CACHE_DIR", str(quick_cache / "other"))
    assert cache.look_up(KERNEL).entry == built


@as_root
@pytest.mark.parametrize("planted", ["folder", "link"])
def test_what_another_user_planted_is_neither_loaded_nor_written(warm_cache, tmp_path, planted):
    cache.obtain([KERNEL])
    warm_cache.rename(tmp_path / "theirs")
    warm_cache.mkdir()
    warm_cache.chmod(0o1777)
    mine = warm_cache / "user-0"
    (tmp_path / "theirs").rename(mine) if planted == "folder" else mine.symlink_to(
        tmp_path / "theirs"
    )
    assert cache.look_up(KERNEL).entry
    os.lchown(mine, sandbox.NOBODY, sandbox.NOBODY)
    with pytest.raises(cake_jit.BuildError, match=r"belongs to another user.*CAKE_JIT_CACHE_DIR"):
        cache.obtain([KERNEL])


@pytest.mark.parametrize("name", [".", "kernel.so", "manifest.json"])
def test_an_entry_that_anyone_can_write_is_not_loaded(warm_cache, name):
    (built,) = cache.obtain([KERNEL])
    (built.folder / name).chmod(0o777)
    found = cache.look_up(KERNEL)
    assert found.entry is None
    assert "any user can write" in found.rejected[0]


def reseal(found, folder, **changes):
    shutil.copytree(found.folder, folder)
    fields = {
        key: value for key, value in found.manifest.items() if key not in ("files", "checksum")
    }
    entry.seal(folder, list(found.manifest["files"]), fields | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"needs": {"cpu": "riscv64"}}, "needs cpu riscv64"),
        ({"needs": {"GLIBC": "2.999"}}, "GLIBC_2.999"),
        ({"needs": {"GLIBCXX": "3.4.999"}}, r"libstdc++ lacks"),
        ({"needs": {"something new": "1"}}, "something new"),
        ({"version": 2}, "from a newer cake_jit"),
        ({"hash": "0" * 20}, "it holds 00000"),
    ],
)
def test_one_cache_serves_a_mixed_fleet(warm_cache, changes, words):
    (mine,) = cache.obtain([KERNEL])
    reseal(mine, mine.folder.with_name("0" * 12), **changes)
    found = cache.look_up(KERNEL)
    assert found.entry.folder == mine.folder
    assert words in found.rejected[0]


def test_version_1_entries_open(tmp_path):
    shutil.copytree(FIXTURES / "cache_v1", tmp_path / "cache", copy_function=shutil.copyfile)
    env = {"CAKE_JIT_CACHE_DIR": tmp_path / "cache"}
    assert cli("cache", "verify", env=env).stdout.startswith("1 entries, 0 unchecked, 0 corrupt")
    (build,) = json.loads(
        cli("show", entries(tmp_path / "cache")[0].parent.name, "--json", env=env).stdout
    )["builds"]
    assert [kernel["kernel"] for kernel in build["kernels"]] == ["fill"]


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CAKE_JIT_CACHE_DIR", "")
    for xdg, base in [("/x", Path("/x")), ("", tmp_path / ".cache"), ("rel", tmp_path / ".cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert folders.writable_cache() == base / "cake_jit"


def test_logging(quick_cache):
    lines = forked(ONE_CALL, env={"CAKE_JIT_LOG": "info"}).stderr.splitlines()
    assert [line.split()[1] for line in lines] == ["built", "loaded"]
    assert forked(ONE_CALL).stderr == ""
    assert "CAKE_JIT_LOG must be" in cli("cache", "path", env={"CAKE_JIT_LOG": "loud"}).stderr
