"""The finished steps of a tuning run, from which an interrupted one resumes."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cake_jit import textfile

FORMAT_VERSION = 1
MAX_BYTES = 256 << 20


class OutOfTime(Exception):
    pass


class Journal:
    """Steps are named by all that went into them, so one of another run is never taken up."""

    def __init__(self, route_file: Path, budget: float | None) -> None:
        self._path = route_file.with_name(f".{route_file.name}.tuning")
        self._deadline = None if budget is None else time.monotonic() + budget
        self._steps: dict[str, Any] = {}
        self._has_advanced = False
        try:
            saved = json.loads(textfile.read_text(self._path, MAX_BYTES))
            if saved["version"] == FORMAT_VERSION:
                self._steps = dict(saved["steps"])
        except (ValueError, KeyError, TypeError, RecursionError):
            pass  # it only saves time

    def has(self, key: object) -> bool:
        return _name(key) in self._steps

    def step(self, key: object, compute: Callable[[], Any]) -> Any:
        """Every run takes at least one new step, so that even the smallest budget gets there."""
        if not self.has(key):
            if self._has_advanced and self._deadline and time.monotonic() > self._deadline:
                raise OutOfTime
            self.note(key, compute())
            self._has_advanced = True
        return self._steps[_name(key)]

    def note(self, key: object, value: object) -> None:
        self._steps[_name(key)] = json.loads(json.dumps(value))
        document = {"version": FORMAT_VERSION, "steps": self._steps}
        textfile.replace_text(self._path, json.dumps(document))

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


def _name(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]
