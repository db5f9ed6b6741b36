"""A signal handler's exception gets through, wherever it is raised."""

import builtins
import ctypes
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import CLI, PREWARM_ONE, entries, finish, is_running, script, start, wait_until
from support import FWD_ROW

import cake_jit
from cake_jit import locks
from cake_jit.jit import cache, folders, host, load
from cake_jit.jit.jobs import job_limit

PROGRAM = FWD_ROW.program("cpu")

TIMES_OUT = """
import os, signal, sys, cake_jit
from cake_jit import locks

def time_out(*_):
    raise TimeoutError("the request timed out")

signal.signal(signal.SIGALRM, time_out)
locks.REPORT_SECONDS = 0.1
try:
    cake_jit.prewarm("cpu", "gated_act.mxfp8_fwd_row")
except TimeoutError as error:
    print(error, flush=True)
assert not locks._lockless
sys.stdin.read()
"""


class SoftTimeLimit(Exception):
    """A task queue's time-out."""


def time_out(server):
    """Once it sleeps: `logging` would swallow an exception raised while it writes."""
    wait_until(lambda: ") S " in Path(f"/proc/{server.pid}/stat").read_text())
    server.send_signal(signal.SIGALRM)
    assert server.stdout.readline() == "the request timed out\n"


def test_a_time_out_during_a_build_leaves_nothing_behind(quick_cache, compiler):
    compiler.hold()
    server = start(sys.executable, "-c", TIMES_OUT, stdin=subprocess.PIPE)
    wait_until(lambda: compiler.pids)
    time_out(server)
    wait_until(lambda: not is_running(compiler.pids[0]), seconds=5)
    assert not list((quick_cache / "tmp").iterdir())
    lock = folders.lock_file(quick_cache, PROGRAM.units("cpu")[1].key)
    with locks.holding(lock, patience=0) as held:
        assert held
    assert finish(server).stderr == ""
    assert not entries(quick_cache)


def test_a_time_out_during_a_wait_leaves_locking_on(quick_cache, compiler):
    compiler.hold()
    builder = start(*CLI, *PREWARM_ONE)
    wait_until(lambda: compiler.pids)
    server = start(sys.executable, "-c", TIMES_OUT, stdin=subprocess.PIPE)
    assert "waited" in server.stderr.readline()
    time_out(server)
    assert "cannot lock" not in finish(server).stderr
    compiler.release()
    finish(builder)
    assert len(compiler.pids) == 1


def test_a_time_out_while_a_compiler_is_asked_its_version(quick_cache, tmp_path):
    pid = tmp_path / "pid"
    slow = script(tmp_path / "slow++", f"echo $$ > {pid}; exec sleep 100")
    server = start(sys.executable, "-c", TIMES_OUT, stdin=subprocess.PIPE, env={"CXX": slow})
    wait_until(lambda: pid.exists() and pid.read_text())
    time_out(server)
    assert not is_running(pid.read_text().strip())
    finish(server)


def raise_once(monkeypatch, owner, name, error):
    """As a handler would during that call."""

    def interrupted(*_, **__):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(owner, name, interrupted)


def load_it():
    load.load_program(PROGRAM, "cpu", 0)


def look_it_up():
    cache.look_up(PROGRAM.units("cpu")[1])


def ask_for_support():
    cake_jit.is_supported("cpu", FWD_ROW.name)


@pytest.mark.parametrize(
    ("work", "owner", "name", "error"),
    [
        (look_it_up, os, "listdir", TimeoutError),
        (look_it_up, os, "stat", TimeoutError),
        (look_it_up, os, "fstat", TimeoutError),
        (load_it, os, "statvfs", TimeoutError),
        (load_it, load, "_code", TimeoutError),
        (load_it, load, "_code", SoftTimeLimit),
        (ask_for_support, os, "listdir", TimeoutError),
        (ask_for_support, os, "listdir", SoftTimeLimit),
        (job_limit, os, "fsdecode", TimeoutError),
        (host.cpu_name, builtins, "open", TimeoutError),
        (host.driver_version.__wrapped__, ctypes, "CDLL", TimeoutError),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_time_out_is_not_taken_for_a_failed_call(monkeypatch, work, owner, name, error):
    load_it()
    raise_once(monkeypatch, owner, name, error("the request timed out"))
    with pytest.raises(error, match="the request timed out"):
        work()


def test_a_file_system_that_times_out_is_only_passed_over(monkeypatch):
    raise_once(monkeypatch, os, "listdir", OSError(errno.ETIMEDOUT, "timed out"))
    assert cache.look_up(PROGRAM.units("cpu")[1]).rejected[0].endswith(": timed out")
