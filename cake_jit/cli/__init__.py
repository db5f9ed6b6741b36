"""The `cake-jit` command. Each subcommand is a module with `configure(parser)`."""

import argparse
import contextlib
import importlib
import json
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import cake_jit
from cake_jit.cli import streams
from cake_jit.errors import CakeJitError

_COMMANDS = {
    "doctor": "check devices, compilers, caches and route files",
    "prewarm": "build programs into the cache, with no need of a GPU",
    "cache": "inspect and trim the cache",
    "show": "describe a program: its sources, flags and resources",
    "routes": "list, explain, check and add route records",
    "bench": "time the routed programs against a copy of the same bytes",
    "tune": "find the fastest programs on this machine and write their records",
    "report": "make an HTML page from ledgers of measurements",
    "reproduce": "check that reproducible_linear gives the checked-in bits on this machine",
}


class _Parser(argparse.ArgumentParser):
    """Takes `--json` at every level, and leaves errors to `main`."""

    def __init__(self, **keywords: object) -> None:
        super().__init__(allow_abbrev=False, **keywords)  # type: ignore[arg-type]
        self.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )

    def error(self, message: str) -> NoReturn:
        if not message.endswith("--help`"):  # else a subcommand has added its own
            message += f"; see `{self.prog} --help`"
        raise argparse.ArgumentError(None, message)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # of `--help` or `--version`, while a failure can still be reported
        super().exit(status, message)


def main(argv: Sequence[str] | None = None) -> int:
    with streams.guarded():
        return _run(sys.argv[1:] if argv is None else argv)


def _run(argv: Sequence[str]) -> int:
    parser = _Parser(prog="cake-jit", description="Build, inspect and measure cake_jit's kernels.")
    parser.add_argument("--version", action="version", version=cake_jit.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv:  # the others' imports are spared
            importlib.import_module(f"cake_jit.cli.{name}").configure(command)

    # Container builds are cancelled with SIGTERM, which must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = parser.parse_args(argv, argparse.Namespace(json=False))
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except streams.OutputFailed as error:
        return 128 + signal.SIGPIPE if error.is_broken_pipe else _fail(str(error), 1, argv)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT, argv)
    except argparse.ArgumentError as error:
        return _fail(str(error), 2, argv)
    except (CakeJitError, ValueError, TypeError, OSError, ImportError) as error:
        return _fail(str(error), 1, argv)


def _fail(message: str, status: int, argv: Sequence[str]) -> int:
    with contextlib.suppress(streams.OutputFailed):  # the first failure is the one to report
        if "--json" in argv:
            print(json.dumps({"error": message}))
        sys.stdout.flush()
    print(f"cake-jit: {message}", file=sys.stderr)
    return status
