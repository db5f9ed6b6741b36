"""What has been measured of each route record."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from cake_jit import settings
from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Value
from cake_jit.jit.program import Program
from cake_jit.routing.record import ANY_GPU, TORCH, Record
from cake_jit.routing.table import Table
from cake_jit.tuning import ledger

MEASURED, STALE, COMPILED_ONLY = "measured", "stale", "compiled only"


def ledgers_of(table: Table) -> list[Path | None]:
    files = [*sorted(settings.ROUTES.glob("*.toml")), *table.user_files]
    return [*map(ledger.beside, files), ledger.default_path()]


class Evidence:
    def __init__(
        self, table: Table, measurements: Iterable[ledger.Measurement] | None = None
    ) -> None:
        self._table = table
        self._by_form = defaultdict(list)
        for each in (
            ledger.read_existing(ledgers_of(table)) if measurements is None else measurements
        ):
            if each.is_routable:
                self._by_form[each.operation].append(each)

    def program(self, record: Record, arch: str, options: Mapping[str, Value] = {}) -> Program:
        """With the default for each option that the record and `options` leave open."""
        family = self._table.family_of(record.form)
        options = family.options_of(record.form).among({**record.when, **options})
        return Program(family, record.form, archs.backend(arch), options, record.params)

    def status(self, record: Record, arch: str) -> str:
        """Stale means that these params were measured, but only before their hash changed."""
        defaults = self._table.family_of(record.form).options.defaults
        status = COMPILED_ONLY
        for each in self._by_form[record.form]:
            options = {**defaults, **each.options}
            if not (
                (each.arch == arch or (arch == ANY_GPU and each.arch != archs.CPU))
                and record.min_size <= each.size <= record.max_size
                and record.admits(options)
            ):
                continue
            try:
                program = self._reached(record, each, options)
            except (ValueError, RouteError):  # a value or a route that is no more
                continue
            serving = program.form if program else TORCH
            if each.implementation != (serving if record.use else ledger.OURS):
                continue
            if program is None:
                return MEASURED
            given = {**program.options, **each.params} if record.use else {**options, **each.params}
            if all(program.constants.get(name, value) == value for name, value in given.items()):
                if each.hash == program.hash:
                    return MEASURED
                status = STALE
        return status

    def _reached(
        self, record: Record, taken: ledger.Measurement, options: Mapping[str, Value]
    ) -> Program | None:
        """The program that a record gives for a measured call. None is PyTorch's way."""
        if not record.use:
            return self.program(record, taken.arch, options)
        if record.use == TORCH:
            return None
        for form in record.form, record.use:
            options = self._table.family_of(form).options_of(form).among(options)
        return self._table.spans(record.use, taken.arch, options).at(taken.size).program
