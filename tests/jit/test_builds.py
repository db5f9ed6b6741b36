"""Builders that race, die, fail or cannot lock."""

import errno
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import sandbox
from processes import (
    CLI,
    ONE_CALL,
    PREWARM_ONE,
    PREWARM_SIX,
    cli,
    entries,
    finish,
    forked,
    heed_sigint,
    is_running,
    python,
    run,
    start,
    wait_until,
)
from support import FIXTURES

IMPATIENT = """
import cake_jit, cake_jit.jit.build as build, cake_jit.locks as locks
locks.REPORT_SECONDS = 0.1
build.GIVE_UP_SECONDS = {}
print(len(cake_jit.prewarm("cpu", "mxfp8_fwd_row").built))
"""


def test_a_waiter_says_what_it_waits_for_and_takes_over_from_a_killed_builder(
    quick_cache, compiler
):
    compiler.hold()
    builder = start(*CLI, *PREWARM_ONE)
    wait_until(lambda: compiler.pids)
    waiter = start(sys.executable, "-c", IMPATIENT.format(600))
    assert re.search(
        r"waited .* build gated_act.mxfp8_fwd_row for cpu .*\.lock", waiter.stderr.readline()
    )
    builder.kill()
    wait_until(lambda: len(compiler.pids) == 2)  # while the dead builder's compiler still hangs
    compiler.release()
    assert finish(waiter).stdout == "1\n"
    finish(builder, -signal.SIGKILL)
    assert len(entries(quick_cache)) == 1


def test_a_waiter_gives_up_on_a_stuck_builder(quick_cache, compiler):
    compiler.hold()
    builder = start(*CLI, *PREWARM_ONE)
    wait_until(lambda: compiler.pids)
    assert "giving up" in python(IMPATIENT.format(0.3), env={"CXX": None}).stderr
    compiler.release()
    finish(builder)
    assert len(entries(quick_cache)) == 1


@pytest.mark.slow
def test_eight_torchrun_ranks_compile_once(empty_cache, compiler, tmp_path):
    barrier = f"""
import os, time, torch
open("{tmp_path}/rank" + os.environ["RANK"], "w").close()
while sum(name.startswith("rank") for name in os.listdir("{tmp_path}")) < 8:
    time.sleep(0.01)
"""
    (tmp_path / "main.py").write_text(barrier + ONE_CALL)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=8"]
    forking = ["--start-method=fork", "--run-path"]  # so that torch is imported once
    run(*torchrun, *forking, "--standalone", "--local-addr=127.0.0.1", tmp_path / "main.py")
    assert len(compiler.pids) == 2  # the binding and the kernel


def test_eight_threads_compile_once(quick_cache, compiler):
    forked(
        f"""
        from concurrent.futures import ThreadPoolExecutor
        import torch
        list(ThreadPoolExecutor(8).map(lambda _: exec({ONE_CALL!r}, {{}}), range(8)))
        """
    )
    assert len(compiler.pids) == 1


@pytest.mark.parametrize("error", ["ENOLCK", "ENOSYS", "ESTALE", "EOPNOTSUPP"])
@pytest.mark.slow
def test_without_flock_each_warns_once_and_builds_privately(quick_cache, compiler, tmp_path, error):
    run("g++", "-shared", "-fPIC", FIXTURES / "broken_flock.cc", "-o", tmp_path / "flock.so")
    env = {"LD_PRELOAD": tmp_path / "flock.so", "FLOCK_ERRNO": getattr(errno, error), "MAX_JOBS": 1}
    compiler.hold()
    both = [start(*CLI, *PREWARM_ONE, "--form=mxfp8_fwd_col", env=env) for _ in range(2)]
    wait_until(lambda: len(compiler.pids) == 2)
    cli("cache", "prune", env=env)  # which cannot tell that they are alive, and must leave them be
    compiler.release()
    assert [finish(each).stderr.count("cannot lock files") for each in both] == [1, 1]
    assert len(entries(quick_cache)) == 2
    assert not list((quick_cache / "tmp").iterdir())
    cli("cache", "verify")


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGINT", "SIGTERM"])
def test_an_interrupt_leaves_no_compiler_and_no_partial_entry(empty_cache, compiler, how):
    builder = start(*CLI, *PREWARM_SIX, "-j2", start_new_session=True, preexec_fn=heed_sigint)
    wait_until(lambda: len(compiler.pids) >= 2)
    if how == "Ctrl-C":
        os.killpg(builder.pid, signal.SIGINT)
    else:
        builder.send_signal(getattr(signal, how))
    assert finish(builder, 130).stderr.endswith("cake-jit: interrupted\n")

    def in_the_cache(process):
        try:
            return is_running(process.name) and str(empty_cache) in os.readlink(process / "cwd")
        except OSError:
            return False

    wait_until(lambda: not any(map(in_the_cache, Path("/proc").glob("[0-9]*"))), seconds=0.5)
    assert len(compiler.pids) < 7
    assert not list((empty_cache / "tmp").iterdir())
    cli("cache", "verify")


@pytest.mark.parametrize(
    ("sabotage", "words"),
    [
        ("echo 'int x = missing;' >> src/config.h", r"config.h:\d+:\d+: error: .missing. was not"),
        ("echo partial > kernel.so; kill -KILL $$", "killed, probably for memory.*MAX_JOBS"),
        ("exit 3", "exit status 3"),
    ],
)
def test_a_failed_compile_is_explained_and_a_retry_works(quick_cache, compiler, sabotage, words):
    compiler.first_run(sabotage)
    message = cli(*PREWARM_ONE, status=1).stderr
    assert re.search(words, message)
    assert "-fopenmp" in Path(re.search("The log is (.*)", message)[1]).read_text()
    assert not entries(quick_cache)
    compiler.first_run("")
    cli(*PREWARM_ONE)
    assert len(entries(quick_cache)) == 1


def test_one_failure_does_not_lose_the_other_builds(quick_cache, compiler):
    compiler.first_run("""! grep -q 'stage = "bwd"' src/config.h || exit 1""")
    assert "failed" in cli(*PREWARM_ONE, "--form=mxfp8_bwd_row", status=1).stderr
    assert len(entries(quick_cache)) == 1


@pytest.mark.parametrize("when", ["writing sources", "compiling"])
def test_a_full_disk_publishes_nothing(quick_cache, compiler, when):
    quick_cache.mkdir()
    grow = f"mount -o remount,size=1m {quick_cache}"
    compiler.first_run("cat /dev/zero > filler")
    commands = f"""
        {grow if when == "compiling" else ""}
        "$@" && exit 1
        [ -z "$(find {quick_cache} -type f ! -name '*.lock' ! -path '*/logs/*')" ] || exit 2
        rm {compiler.folder}/first; {grow}; "$@"
    """
    result = run(
        *sandbox.command("--tiny", quick_cache), "sh", "-c", commands, "sh", *CLI, *PREWARM_ONE
    )
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    assert "1 built" in result.stdout


@pytest.mark.slow
def test_max_jobs_bounds_the_compilers(quick_cache, compiler):
    busy = compiler.folder / "busy"
    compiler.first_run(f'mkdir {busy} || exit 1; "$@"; rmdir {busy}; exit')
    cli("prewarm", "--arch=cpu", "--form=gated_act.mxfp8_fwd_*", env={"MAX_JOBS": 1})
    assert len(compiler.pids) == 3
    assert "failed" in cli(*PREWARM_SIX, "-j3", status=1).stderr


@pytest.mark.parametrize("name", ["zoë".encode(), "zoë".encode("latin-1")])
@pytest.mark.slow
def test_a_cache_whose_path_the_locale_cannot_spell(only_the_binding, tmp_path, name):
    cache = tmp_path / os.fsdecode(name)
    shutil.copytree(only_the_binding, cache)
    env = {"CAKE_JIT_CACHE_DIR": cache, "LC_ALL": "C", "PYTHONUTF8": 0}
    second_binding = (
        "assert cake_jit.rms_norm(torch.full((4,), 3.0), None, 0.0).tolist() == [1] * 4"
    )
    python(ONE_CALL + second_binding, env=env)
    assert len(entries(cache)) == 4


@pytest.mark.slow
def test_paths_with_special_characters(tmp_path):
    odd = tmp_path / "a b$c:d;e'f\"g#h|i&j(k)*?é\\m`n`"
    odd.mkdir()
    (odd / "g++").symlink_to(run("which", "g++").stdout.strip())
    (odd / "venv").symlink_to(sys.prefix)
    env = {"CAKE_JIT_CACHE_DIR": odd / "new\nline", "CXX": odd / "g++"}
    moved = odd / "venv" / Path(sys.executable).relative_to(sys.prefix)
    run(moved, "-c", ONE_CALL, env=env, cwd=odd)
    assert len(entries(odd / "new\nline")) == 2
