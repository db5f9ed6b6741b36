"""Standard output and error that may be closed, full, or a pipe whose reader has gone."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from cake_jit.errors import reraise_interrupt


class OutputFailed(Exception):
    """Standard output took no more. It is no `OSError`, so that nothing takes it for a file's."""

    def __init__(self, error: OSError) -> None:
        super().__init__(f"cannot write to standard output: {error.strerror}")
        self.is_broken_pipe = isinstance(error, BrokenPipeError)


class _Stream:
    """After a write has failed, the rest goes nowhere. So does Python's own flush at exit."""

    def __init__(self, stream: TextIO | None, is_output: bool) -> None:
        # For a closed descriptor Python has None, and `print` would hide that nothing is written.
        # This one refuses writes too, and keeps the number from going to a file of ours.
        self._stream = stream or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
        self._is_output = is_output

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reraise_interrupt(error)
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._is_output:
                raise OutputFailed(error) from None


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A failure of standard output raises `OutputFailed`. One of standard error stops no work."""
    stdout, stderr = _Stream(sys.stdout, is_output=True), _Stream(sys.stderr, is_output=False)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            stderr.flush()
