"""Progress on standard error: one line that changes on a terminal, plain lines in a log."""

import os
import sys
import time
from typing import Self


class Progress:
    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._start, self._on_terminal = time.monotonic(), sys.stderr.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        line = f"[{self._done}/{self._total}, {time.monotonic() - self._start:.0f} s] {text}"
        if self._on_terminal:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{line[: width - 1]}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def advance(self, text: str | None = None) -> None:
        self._done += 1
        if text:
            self.say(text)
