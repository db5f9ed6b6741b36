"""What has been measured of each route record."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings
from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Value, Values
from cake_jit.jit.kernel_hash import kernel_hash
from cake_jit.jit.program import Program
from cake_jit.routing.record import ANY_GPU, TORCH, Record
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger
from cake_jit.tuning.ledger import Measurement

MEASURED, STALE, COMPILED_ONLY = "measured", "stale", "compiled only"


class _Finding(NamedTuple):
    """The status that measurements give to a record that admits their calls."""

    status: str
    arch: str
    hardware: str
    rows: int | None
    options: tuple[tuple[str, Value], ...]


def ledgers_of(table: Table) -> list[Path | None]:
    shipped = sorted(settings.ROUTES.glob("*.jsonl"))
    return [*shipped, *map(ledger.beside, table.user_files), ledger.default_path()]


class Evidence:
    """A measurement is judged once for all the records that share its params, or a `use`."""

    def __init__(self, table: Table, measurements: Iterable[Measurement] | None = None) -> None:
        self.table = table
        if measurements is None:
            measurements = ledger.read_existing(ledgers_of(table))
        forms = set(table.forms())
        self._measurements: dict[object, list[Measurement]] = defaultdict(list)
        for each in sorted(measurements, key=lambda each: each.size):
            if each.is_routable and each.operation in forms:
                params = each.params if each.implementation == ledger.OURS else None
                self._measurements[self._key(each.operation, each.arch, params)].append(each)
        self._findings: dict[object, dict[_Finding, list[int]]] = {}

    def status(self, record: Record, arch: str) -> str:
        """Stale means that these params were measured, but only before their kernel changed."""
        found = set()
        for each, sizes in self._findings_of(record, arch).items():
            is_in_scope = record.scope.admits(each.hardware, each.rows)
            if arch in (each.arch, ANY_GPU) and is_in_scope and record.admits(dict(each.options)):
                first = bisect.bisect_left(sizes, record.min_size)
                if first < len(sizes) and sizes[first] <= record.max_size:
                    found.add(each.status)
        return next((status for status in (MEASURED, STALE) if status in found), COMPILED_ONLY)

    def _key(self, form: str, arch: str, params: Values | None) -> object:
        """`params` is None where a `use` leads elsewhere."""
        backend = self.table.family_of(form).backends.get(archs.backend(arch))
        changed = (
            tuple(backend.params.changed(params).items())
            if backend and params is not None
            else None
        )
        return form, archs.backend(arch), changed

    def _findings_of(self, record: Record, arch: str) -> dict[_Finding, list[int]]:
        """With the sizes of each in order. They do not depend on the record's bounds or `when`."""
        key = self._key(record.form, arch, None if record.use else record.params)
        if (key, record.use) not in self._findings:
            defaults = self.table.family_of(record.form).options.defaults
            findings = self._findings[key, record.use] = defaultdict(list)
            for each in self._measurements[key]:
                options = {**defaults, **each.options}
                if status := self._judge(record, each, options):
                    call = each.arch, each.hardware, each.rows, tuple(options.items())
                    findings[_Finding(status, *call)].append(each.size)
        return self._findings[key, record.use]

    def _judge(self, record: Record, taken: Measurement, options: Values) -> str | None:
        """None if what was measured is not what the record leads to."""
        try:
            program = self._reached(record, taken, options)
        except (ValueError, RouteError):  # a value or a route that is no more
            return None
        serving = program.form if program else TORCH
        if taken.implementation != (serving if record.use else ledger.OURS):
            return None
        if program is None:
            return MEASURED
        given = {**(program.options if record.use else options), **taken.params}
        if any(program.constants.get(name, value) != value for name, value in given.items()):
            return None
        same = taken.hash == program.hash or taken.kernel_hash == kernel_hash(program)
        return MEASURED if same else STALE

    def _reached(self, record: Record, taken: Measurement, options: Values) -> Program | None:
        """The program that a record gives for a measured call. None is the PyTorch fallback."""
        if record.use == TORCH:
            return None
        options = self.table.options_of(record.form).among(options)
        if not record.use:
            family, backend = self.table.family_of(record.form), archs.backend(taken.arch)
            return Program(family, record.form, backend, options, record.params)
        options = self.table.options_of(record.use).among(options)
        spans = self.table.spans(record.use, taken.arch, options, taken.hardware, taken.rows)
        return spans.at(taken.size).program
