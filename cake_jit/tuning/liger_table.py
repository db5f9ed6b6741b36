"""The table of Liger's kernels beside ours, from what `scripts/bench_liger.py` measured."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cake_jit.tuning.ledger import OURS, Measurement, Standing

PREFIX = "liger:"  # of an operation, before Liger's name for the kernel
LIGER, EAGER, COMPILED = "Liger", "eager", "torch.compile"
NOTE, DISAGREES = "note", "disagrees"  # among a peer's params
MARGIN = 1.01  # a row is lost if our time is more than this times a peer's

_USUAL = (LIGER, EAGER, COMPILED)
COLUMNS = ["Kernel", "Result", "Shape", "Notes", OURS, *_USUAL]
LABELS = 4  # the columns before the times


class Row(NamedTuple):
    ours: Measurement
    peers: list[Measurement]  # the fastest first

    @property
    def winners(self) -> list[str]:
        """The peers that beat us in their own run."""
        return [each.implementation for each in self.peers if (each.speedup or 1) * MARGIN < 1]

    @property
    def is_lost(self) -> bool:
        return bool(self.winners)

    def peer(self, name: str) -> Measurement | None:
        return next((each for each in self.peers if each.implementation == name), None)

    def cells(self) -> list[str]:
        """One for each of `COLUMNS`."""
        kernel = self.ours.operation.removeprefix(PREFIX)
        times = [_time(self.ours), *(_time(self.peer(name)) for name in _USUAL)]
        return [kernel, self._result(), self.ours.workload, self._notes(), *times]

    def _result(self) -> str:
        if self.winners:
            return f"Lost to {' and '.join(self.winners)}"
        if self.peer(LIGER) is None:
            return "Liger did not run"
        return "Won" if min(each.speedup or 0 for each in self.peers) > MARGIN else "Level"

    def _notes(self) -> str:
        notes = []
        for each in self.peers:
            if DISAGREES in each.params:
                notes.append(f"{each.implementation} disagrees in {each.params[DISAGREES]}.")
            if NOTE in each.params:
                notes.append(str(each.params[NOTE]))
            if each.implementation not in _USUAL:
                notes.append(f"{each.implementation}: {_time(each)}.")
        return " ".join(notes)


def includes(measurement: Measurement) -> bool:
    return measurement.operation.startswith(PREFIX)


def by_pass(standings: Iterable[Standing]) -> dict[str, list[Row]]:
    """Other operations are left out."""
    tables: dict[str, list[Row]] = {}
    for standing in standings:
        if includes(standing.record) and (ours := standing.of(OURS)):
            peers = [each for each in standing.entrants if each is not ours]
            tables.setdefault(str(ours.options.get("pass", "")), []).append(Row(ours, peers))
    return tables


def summary(rows: Sequence[Row]) -> str:
    beside = sum(row.peer(LIGER) is not None for row in rows)
    lost = [row.winners for row in rows if row.is_lost]
    to_liger = sum(any(LIGER in name for name in winners) for winners in lost)
    return (
        f"Kernels timed beside Liger: {beside}. Lost to Liger by more than {MARGIN - 1:.0%}:"
        f" {to_liger}. Lost to PyTorch alone: {len(lost) - to_liger}."
    )


def _time(measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    time = f"{measurement.microseconds:.{1 if measurement.microseconds < 100 else 0}f}"
    return f"{time} ({measurement.speedup:.2f}x)" if measurement.speedup else time
