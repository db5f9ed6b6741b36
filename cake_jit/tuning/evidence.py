"""What has been measured of each route record."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings
from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Value
from cake_jit.jit.kernel_hash import kernel_hash
from cake_jit.jit.program import Program
from cake_jit.routing.record import ANY_GPU, TORCH, Record
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger
from cake_jit.tuning.ledger import Measurement

MEASURED, STALE, COMPILED_ONLY = "measured", "stale", "compiled only"


def ledgers_of(table: Table) -> list[Path | None]:
    files = [*sorted(settings.ROUTES.glob("*.toml")), *table.user_files]
    return [*map(ledger.beside, files), ledger.default_path()]


class _Finding(NamedTuple):
    """The status that some measurements give to a record that admits their calls."""

    status: str
    arch: str
    options: tuple[tuple[str, Value], ...]


# Measurements by the names of the params that they state, then by those params' values.
_ByParams = dict[tuple[str, ...], dict[tuple[Value, ...], list[Measurement]]]


class Evidence:
    """A measurement is judged once for all the records that share its params, or a `use`."""

    def __init__(self, table: Table, measurements: Iterable[Measurement] | None = None) -> None:
        self.table = table
        if measurements is None:
            measurements = ledger.read_existing(ledgers_of(table))
        self._by_form: dict[tuple[str, str], list[Measurement]] = defaultdict(list)  # and backend
        for each in measurements:
            if each.is_routable:
                self._by_form[each.operation, archs.backend(each.arch)].append(each)
        self._by_params: dict[tuple[str, str], _ByParams] = {}
        self._findings: dict[tuple[object, ...], dict[_Finding, list[int]]] = {}

    def program(self, record: Record, arch: str, options: Mapping[str, Value] = {}) -> Program:
        """With the default for each option that the record and `options` leave open."""
        family = self.table.family_of(record.form)
        options = family.options_of(record.form).among({**record.when, **options})
        return Program(family, record.form, archs.backend(arch), options, record.params)

    def status(self, record: Record, arch: str) -> str:
        """Stale means that these params were measured, but only before their kernel changed."""
        found = set()
        for finding, sizes in self._findings_of(record, archs.backend(arch)).items():
            if arch in (finding.arch, ANY_GPU) and record.admits(dict(finding.options)):
                first = bisect.bisect_left(sizes, record.min_size)
                if first < len(sizes) and sizes[first] <= record.max_size:
                    found.add(finding.status)
        return next((status for status in (MEASURED, STALE) if status in found), COMPILED_ONLY)

    def _findings_of(self, record: Record, backend: str) -> dict[_Finding, list[int]]:
        """With the sizes of each in order. They do not depend on the record's bounds or `when`."""
        key = (record.form, backend, record.use, frozenset(record.params.items()))
        if key not in self._findings:
            defaults = self.table.family_of(record.form).options.defaults
            findings = defaultdict(list)
            for each in sorted(self._candidates(record, backend), key=lambda each: each.size):
                options = {**defaults, **each.options}
                if status := self._judge(record, each, options):
                    findings[_Finding(status, each.arch, tuple(options.items()))].append(each.size)
            self._findings[key] = findings
        return self._findings[key]

    def _candidates(self, record: Record, backend: str) -> list[Measurement]:
        """The measurements of its form that state no other value for any of its params."""
        key = record.form, backend
        if record.use:
            return self._by_form[key]
        defaults = self.table.family_of(record.form).backends[backend].params.defaults
        if key not in self._by_params:
            index: _ByParams = defaultdict(lambda: defaultdict(list))
            for each in self._by_form[key]:
                names = tuple(name for name in defaults if name in each.params)
                index[names][tuple(each.params[name] for name in names)].append(each)
            self._by_params[key] = index
        params = {**defaults, **record.params}
        return [
            each
            for names, by_values in self._by_params[key].items()
            for each in by_values.get(tuple(params[name] for name in names), ())
        ]

    def _judge(
        self, record: Record, taken: Measurement, options: Mapping[str, Value]
    ) -> str | None:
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

    def _reached(
        self, record: Record, taken: Measurement, options: Mapping[str, Value]
    ) -> Program | None:
        """The program that a record gives for a measured call. None is PyTorch's way."""
        if not record.use:
            return self.program(record, taken.arch, options)
        if record.use == TORCH:
            return None
        for form in record.form, record.use:
            options = self.table.family_of(form).options_of(form).among(options)
        return self.table.spans(record.use, taken.arch, options).at(taken.size).program
