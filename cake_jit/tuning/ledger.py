"""Measurements, one JSON object a line. Each line has its version, so files can be concatenated."""

import dataclasses
import datetime
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cake_jit import settings, textfile
from cake_jit.jit.family import Value
from cake_jit.routing.record import TORCH

FORMAT_VERSION = 2
MAX_BYTES = 256 << 20
MAX_LINE = 16 << 10
OURS = "cake_jit"

_REQUIRED = ["operation", "workload", "dtype", "hardware", "arch", "implementation"]
_REQUIRED += ["microseconds", "method", "date"]
_TYPES: dict[str, Any] = {"options": dict, "params": dict}
_TYPES |= dict.fromkeys(["microseconds", "spread", "floor_microseconds", "speedup"], float)
_TYPES |= dict.fromkeys(["size", "rows", "bytes", "flops", "peak_bytes", "held_bytes"], int)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A figure that was not measured is None, and is left out of the line."""

    operation: str  # a form, or a public op
    workload: str  # a shape, such as 4096x7168
    dtype: str
    options: Mapping[str, Value] = field(default_factory=dict)
    hardware: str
    arch: str
    implementation: str  # OURS, what a record's `use` led to, or a peer
    hash: str = ""  # of cake_jit's program
    kernel_hash: str = ""  # of the code that it ran on the device; version 1 has none
    params: Mapping[str, Value] = field(default_factory=dict)  # or what a table says of a peer
    size: int = 0
    rows: int | None = None  # if its route was looked up with them
    bytes: int | None = None
    flops: int | None = None
    microseconds: float
    spread: float | None = None
    floor_microseconds: float | None = None
    speedup: float | None = None  # of a peer: its time over ours in the same run
    peak_bytes: int | None = None  # the most that the call had allocated at once
    held_bytes: int | None = None  # what forward left allocated
    method: str
    date: str = field(default_factory=now)

    @property
    def contest(self) -> tuple[str, ...]:
        """Measurements with the same one can be compared."""
        options = json.dumps(self.options, sort_keys=True)
        return self.hardware, self.operation, self.dtype, options, self.workload

    @property
    def instant(self) -> tuple[float, str]:
        """Orders by time. A date with no offset is in UTC, and free text is before all dates."""
        try:
            date = datetime.datetime.fromisoformat(self.date)
        except ValueError:
            return -math.inf, self.date
        return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp(), ""

    @property
    def entrant(self) -> str:
        """The hash of a program, or else the implementation."""
        return self.hash or self.implementation

    @property
    def is_routable(self) -> bool:
        """Whether a route could lead to what was measured, as none does to a peer."""
        return bool(self.hash) or self.implementation in (OURS, TORCH)

    @property
    def share_of_floor(self) -> float | None:
        return self.floor_microseconds and self.floor_microseconds / self.microseconds

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.bytes and self.bytes / self.microseconds / 1000

    def figures(self, share: str = ".1%") -> dict[str, str]:
        """As text, which is empty for one that is unknown."""
        formats = {
            "time": (self.microseconds, "{:.2f}"),
            "spread": (self.spread, "{:.1%}"),
            "bandwidth": (self.gigabytes_per_second, "{:.1f}"),
            "floor": (self.floor_microseconds, "{:.2f}"),
            "share": (self.share_of_floor, f"{{:{share}}}"),
            "tflops": (self.flops and self.flops / self.microseconds / 1e6, "{:.1f} TFLOP/s"),
            "speedup": (self.speedup, "{:.2f}x"),
            "peak": _memory(self.peak_bytes),
            "held": _memory(self.held_bytes),
        }
        return {n: "" if value is None else f.format(value) for n, (value, f) in formats.items()}

    def to_json(self) -> dict[str, Any]:
        share = self.share_of_floor and round(self.share_of_floor, 4)
        line = {"version": FORMAT_VERSION, **dataclasses.asdict(self), "share_of_floor": share}
        return {name: value for name, value in line.items() if value is not None}


def _memory(size: int | None) -> tuple[float | None, str]:
    if size and size >= 2**30:
        return size / 2**30, "{:.1f} GiB"
    return size and size / 2**20, "{:.0f} MiB"


@dataclass(frozen=True)
class Standing:
    """One contest: each implementation's latest measurement, fastest first."""

    entrants: list[Measurement]
    displaced: Measurement | None  # the holder before this one

    @property
    def record(self) -> Measurement:
        return self.entrants[0]

    def of(self, implementation: str) -> Measurement | None:
        return next((each for each in self.entrants if each.implementation == implementation), None)

    @property
    def routed(self) -> Measurement | None:
        """The latest that is not a peer's."""
        routable = (each for each in self.entrants if each.is_routable)
        return max(routable, key=lambda each: each.instant, default=None)


def standings(
    measurements: Iterable[Measurement], defaults: Mapping[str, Mapping[str, Value]] = {}
) -> list[Standing]:
    """Replays the measurements in order of date. One from before an option has its default."""
    contests: dict[tuple[str, ...], Standing] = {}
    for new in sorted(measurements, key=lambda each: each.instant):
        options = {**defaults.get(new.operation, {}), **new.options}
        new = dataclasses.replace(new, options=options)
        old = contests.get(new.contest, Standing([], None))
        others = [each for each in old.entrants if each.implementation != new.implementation]
        entrants = sorted([*others, new], key=lambda each: each.microseconds)
        changed = old.entrants and _holder(old.record) != _holder(entrants[0])
        contests[new.contest] = Standing(entrants, old.record if changed else old.displaced)
    return sorted(contests.values(), key=lambda each: (*each.record.contest[:-1], each.record.size))


def _holder(measurement: Measurement) -> tuple[str, str]:
    return measurement.implementation, measurement.hash


def default_path() -> Path | None:
    """Outside the cache, which may be thrown away. None for a user with no home folder."""
    return settings.path("CAKE_JIT_LEDGER") or settings.user_path(
        "XDG_STATE_HOME", "~/.local/state", "cake_jit/ledger.jsonl"
    )


def beside(route_file: Path) -> Path:
    """Where the measurements behind a file's records are kept."""
    return route_file.with_suffix(".jsonl")


def read(path: Path) -> list[Measurement]:
    return textfile.parse_lines(path, _parse, MAX_BYTES)


def read_existing(paths: Iterable[Path | None]) -> list[Measurement]:
    found = dict.fromkeys(os.path.realpath(path) for path in paths if path and os.path.exists(path))
    return [measurement for path in found for measurement in read(Path(path))]


def append(path: Path, measurements: Sequence[Measurement]) -> None:
    def choose(text: str) -> str:
        if text.strip() and not (text.lstrip()[0] == "{" and '"microseconds"' in text):
            raise ValueError(f"{path} is not a ledger, so nothing was added to it")
        return _lines(measurements)

    path.parent.mkdir(parents=True, exist_ok=True)
    textfile.append_lines(path, choose)


def merge(path: Path, measurements: Sequence[Measurement]) -> None:
    """Adds to a file that keeps only each implementation's latest measurement of a workload."""
    current = standings([*read_existing([path]), *measurements])
    # The slowest first, so that among those of one date the fastest is the one that displaces.
    kept = [each for contest in current for each in reversed(contest.entrants)]
    textfile.replace_text(path, _lines(kept))


def _lines(measurements: Sequence[Measurement]) -> str:
    return "".join(json.dumps(each.to_json()) + "\n" for each in measurements)


def _parse(line: str) -> Measurement:
    if len(line) > MAX_LINE:
        raise ValueError(f"is longer than the limit of {MAX_LINE >> 10} KiB")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError("must be a JSON object with a version; mend the line or delete it")
    textfile.check_version(fields.pop("version"), FORMAT_VERSION)
    fields.pop("share_of_floor", None)
    textfile.expect_keys(fields, _REQUIRED, [each.name for each in dataclasses.fields(Measurement)])
    for name, value in fields.items():
        if not _is_valid(name, value):
            raise ValueError(f"{name} cannot be {value!r}")
    return Measurement(**fields)


def _is_valid(name: str, value: object) -> bool:
    kind = _TYPES.get(name, str)
    if kind is dict:
        return isinstance(value, dict) and all(isinstance(each, Value) for each in value.values())
    if kind is str:
        return isinstance(value, str)
    if not isinstance(value, int | float) or (kind is int and not isinstance(value, int)):
        return False
    least = 1e-6 if name.endswith("microseconds") else 0
    return least <= value < 2**63 and math.isfinite(value)
