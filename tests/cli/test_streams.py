"""Commands whose output is closed, full, or a pipe that nobody reads."""

import json
import os

import pytest
from processes import CLI, PREWARM_ONE, entries, run
from support import FIXTURES

LONG = ["routes", "list"]  # more than a buffer holds, so that `print` itself fails
SHORT = ["cache", "path"]
COMMANDS = [LONG, [*LONG, "--json"], SHORT, [*SHORT, "--json"], ["--help"], ["--version"]]
BUFFERED = {"PYTHONUNBUFFERED": None}


def redirected(redirection, *arguments, env=BUFFERED, **keywords):
    return run("sh", "-c", f'exec "$@" {redirection}', "sh", *CLI, *arguments, env=env, **keywords)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
@pytest.mark.parametrize(
    ("redirection", "cause"),
    [(">&-", "Bad file descriptor"), (">/dev/full", "No space left on device")],
)
def test_output_that_cannot_be_written(command, redirection, cause):
    result = redirected(redirection, *command, status=1)
    assert result.stderr == f"cake-jit: cannot write to standard output: {cause}\n"


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_closed_pipe_ends_a_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert run(*CLI, *command, stdout=pipe, env=BUFFERED, status=141).stderr == ""


def test_unbuffered_help_that_cannot_be_written():
    result = redirected(">/dev/full", "--help", env={"PYTHONUNBUFFERED": 1}, status=1)
    assert "cannot write to standard output" in result.stderr


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_an_earlier_failure_is_the_one_reported(redirection):
    (line,) = redirected(redirection, "routes", "--json", status=2).stderr.splitlines()
    assert "required: ACTION" in line


def test_a_file_is_written_though_the_output_is_closed(tmp_path):
    page = tmp_path / "page.html"
    redirected("<&- >&- 2>&-", "report", FIXTURES / "ledger_v1.jsonl", "-o", page, status=1)
    assert page.read_text().endswith("</html>\n")


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_progress_and_errors_that_cannot_be_written_stop_no_work(quick_cache, redirection):
    built = json.loads(redirected(redirection, *PREWARM_ONE, "--json").stdout)["built"]
    assert len(built) == len(entries(quick_cache)) == 1
    assert redirected(redirection, "routes", status=2).stdout == ""
    assert redirected(redirection, *SHORT, env=BUFFERED | {"CAKE_JIT_LOG": "loud"}).stdout
