"""Runs independent commands in parallel under ninja."""

import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from cake_jit.errors import BuildError, ToolchainError, os_errors_as, suppress_os_errors
from cake_jit.jit import compilers, entry


def run(
    work: Path, commands: Sequence[Sequence[str]], jobs: int, finished: Callable[[int, int], None]
) -> None:
    """Runs command `i` in `work/i` with its output in the build log, then `finished(i, status)`.

    However this returns, it leaves nothing running.
    """
    (work / "build.ninja").write_bytes(os.fsencode(_manifest(commands)))
    # MAKEFLAGS could tie ninja to a job server that this process does not pass on.
    environment = {**os.environ, "NINJA_STATUS": "finished ", "TMPDIR": "..", "MAKEFLAGS": ""}
    program = compilers.find_ninja()
    with os_errors_as(ToolchainError, f"ninja at {program} does not run"):
        ninja = subprocess.Popen(
            [program, "-j", str(jobs)],
            cwd=work,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    output = []
    with ninja:
        try:
            for line in ninja.stdout or ():
                if line.startswith("finished "):
                    step = int(line.split()[1])
                    finished(step, _status(work / f"{step}.status"))
                else:
                    output.append(line)
        except BaseException:
            ninja.send_signal(signal.SIGTERM)  # which it passes on to the compilers
            ninja.communicate()
            raise
    if ninja.returncode:
        reason = "".join(output[-3:]).strip() or f"exit status {ninja.returncode}"
        raise BuildError(f"ninja failed in {work.parent}: {reason}")


def _manifest(commands: Sequence[Sequence[str]]) -> str:
    # A step's output is its exit status, so that one failure does not stop the others.
    lines = [
        "rule compile",
        f"  command = (cd $step && $run) > $step/{entry.LOG} 2>&1; echo $$? > $out",
        "  description = $step",
    ]
    for step, command in enumerate(commands):
        text = shlex.join(command)
        if "\n" in text or "\r" in text:
            raise ToolchainError(f"ninja cannot run a command that holds a line break: {text!r}")
        lines += [f"build {step}.status: compile", f"  step = {step}"]
        lines.append(f"  run = {text.replace('$', '$$')}")
    return "\n".join(lines) + "\n"


def _status(file: Path) -> int:
    with suppress_os_errors(), contextlib.suppress(ValueError):
        return int(file.read_text())
    return -1  # the disk is full, or the shell itself was killed
