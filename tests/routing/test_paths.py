"""Variables that name files, in a process that moves, and signals that arrive during a wait."""

import contextlib
import fcntl
import os
import signal

import pytest
from processes import forked, python
from support import BWD_BOTH, FIXTURES, FWD_ROW, SHIPPED

import cake_jit
from cake_jit.routing import editor, usage
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger
from cake_jit.tuning.journal import Journal

PRELUDE = f"""
import os, shutil, sys, cake_jit
first = lambda: cake_jit.load("{FWD_ROW.name}", "cpu", 1)
second = lambda: cake_jit.load("{BWD_BOTH.name}", "cpu", 1)
third = lambda: cake_jit.load("gated_act.mxfp8_fwd_col", "cpu", 1)
os.chdir(sys.argv[1])
"""


def test_a_relative_record_stays_one_file(tmp_path):
    code = "first(); os.mkdir('sub'); os.chdir('sub'); second()"
    forked(PRELUDE + code, tmp_path, env={"CAKE_JIT_RECORD": "logs/usage.txt"})
    (file,) = tmp_path.rglob("usage.txt")
    assert file == tmp_path / "logs/usage.txt"
    assert [use.form for use in usage.read_uses(file, SHIPPED)] == [FWD_ROW.name, BWD_BOTH.name]


@pytest.mark.parametrize("before", ["", "first(); "], ids=["at once", "after a call"])
def test_a_record_whose_folder_is_deleted_gives_one_warning(tmp_path, before):
    for form in (FWD_ROW.name, BWD_BOTH.name, "gated_act.mxfp8_fwd_col"):
        cake_jit.prewarm("cpu", form)
    (folder := tmp_path / "gone").mkdir()
    code = before + "shutil.rmtree(sys.argv[1]); second(); third(); second()"
    result = forked(PRELUDE + code, folder, env={"CAKE_JIT_RECORD": "usage.txt"})
    (warning,) = result.stderr.splitlines()
    assert "CAKE_JIT_RECORD=usage.txt" in warning
    assert not folder.exists()


def test_the_other_relative_variables_keep_their_meaning_too(tmp_path):
    code = """
        import os
        from cake_jit.jit import folders
        from cake_jit.routing.route_file import user_paths
        from cake_jit.tuning.ledger import default_path
        for _ in range(2):
            print(folders.configured_cache(), *folders.prebuilt_caches(), *user_paths())
            print(default_path())
            os.chdir("/")
    """
    names = ["CACHE_DIR", "PREBUILT", "ROUTES", "LEDGER"]
    output = python(code, cwd=tmp_path, env={f"CAKE_JIT_{name}": name for name in names}).stdout
    assert output.split() == [str(tmp_path / name) for name in names] * 2


def test_a_relative_cache_in_a_deleted_folder_is_a_clear_error(tmp_path):
    code = f"import os, cake_jit; os.rmdir(os.getcwd()); cake_jit.prewarm('cpu', '{FWD_ROW.name}')"
    error = python(code, cwd=tmp_path, env={"CAKE_JIT_CACHE_DIR": "cache"}, status=1).stderr
    assert "'cache', but the working folder has been deleted" in error.splitlines()[-1]


@contextlib.contextmanager
def expecting_a_timeout():
    def handler(*_):
        raise TimeoutError("the caller's own")

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(TimeoutError, match="the caller's own"):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextlib.contextmanager
def locked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def test_a_handlers_timeout_ends_a_wait_for_a_lock(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("CAKE_JIT_RECORD", str(file))
    with locked(file), expecting_a_timeout():
        ledger.append(file, ledger.read(FIXTURES / "ledger_v1.jsonl"))
    with locked(tmp_path), expecting_a_timeout(), editor.editing(tmp_path / "mine.toml"):
        pass
    with locked(file), expecting_a_timeout():
        usage.note(usage.Use(FWD_ROW.name, {}))
    usage.note(usage.Use(FWD_ROW.name, {}))  # the line was not given up
    assert usage.read_uses(file, SHIPPED) == [(FWD_ROW.name, {})]


def test_a_handlers_timeout_ends_a_wait_for_a_file(tmp_path):
    os.mkfifo(tmp_path / "slow.toml")
    os.mkfifo(tmp_path / ".slow.toml.tuning")
    with expecting_a_timeout():
        Table([tmp_path / "slow.toml"])
    with expecting_a_timeout():
        Journal(tmp_path / "slow.toml", None)
