"""Real processes, and a real compiler that a test can watch and hold up."""

import multiprocessing
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

CLI = (sys.executable, "-m", "cake_jit")
TIMEOUT = 300
OLD_NVRTC = Path(sys.prefix, "cuda12")  # 12.8, from scripts/setup
SIX_FORMS = "gated_act.mxfp8_[fb]wd_*"
PREWARM_ONE = ("prewarm", "--arch=cpu", "--form=gated_act.mxfp8_fwd_row")
PREWARM_SIX = ("prewarm", "--arch=cpu", f"--form={SIX_FORMS}")
# silu(32) * 32 is 1024.
ONE_CALL = """
import torch, cake_jit
q = cake_jit.silu_and_mul_mxfp8_quantize(torch.full((1, 64), 32.0).bfloat16())
assert cake_jit.dequantize(q.row_output, q.row_scales).unique().tolist() == [1024]
"""


def environment(changes):
    """This process's, with these variables added, and those that are None removed."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def start(*command, env=None, **keywords):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), env=environment(env), **(pipes | keywords))


def heed_sigint():
    """A `preexec_fn`. A shell's background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish(process, status=0, timeout=TIMEOUT):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status is None or process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*command, status=0, **keywords):
    return finish(start(*command, **keywords), status)


def python(code, *arguments, **keywords):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **keywords)


def on_ranks(script, *arguments, env=None, ranks=2):
    """Under torchrun, on the CPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    return run(*torchrun, *loopback, script, *arguments, env=env)


def forked(code, *arguments, status=0, env=None):
    """Like `python`, but forked from a server that has spent the seconds that `import torch` takes.

    All of cake_jit is still new to the process. It does not suit a test of how a process starts or
    ends, or of variables that are read before or by that import.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    argv = ["-c", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("stdout", "stderr")]
        process = context.Process(target=_execute, args=(code, argv, environment(env), files))
        process.start()
        try:
            process.join(TIMEOUT)
        finally:
            process.kill()
            process.join()
        stdout, stderr = (file.read_text() for file in files)
    assert process.exitcode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(argv, status, stdout, stderr)


def _execute(code, argv, env, files):
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    assert "cake_jit" not in sys.modules
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    exec(textwrap.dedent(code), {"__name__": "__main__"})


def cli(*arguments, **keywords):
    if arguments and arguments[0] in ("bench", "doctor", "tune"):  # these import torch
        return forked("import cake_jit.__main__", *arguments, **keywords)
    return run(*CLI, *arguments, **keywords)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def entries(cache, arch="*"):
    return sorted(file.parent for file in Path(cache).glob(f"{arch}/*/*/manifest.json"))


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{textwrap.dedent(text)}\n")
    path.chmod(0o755)
    return path


class SpiedCompiler:
    """g++ behind a launcher that notes each compile, and waits while it is held."""

    def __init__(self, folder):
        self.folder, quoted = folder, shlex.quote(str(folder))
        launcher = f"""
            case "$*" in *--version*) exec "$@" ;; esac
            echo $$ >> {quoted}/compiles
            while [ -e {quoted}/hold ]; do sleep 0.02; done
            [ ! -e {quoted}/first ] || . {quoted}/first
            exec "$@"
        """
        self.command = shlex.join([str(script(folder / "launcher", launcher)), "g++"])
        (folder / "compiles").touch()

    @property
    def pids(self):
        return (self.folder / "compiles").read_text().split()

    def hold(self):
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def first_run(self, shell_text):
        (self.folder / "first").write_text(shell_text)
