"""What has been measured of each route record."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from cake_jit import settings
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Value
from cake_jit.jit.program import Program
from cake_jit.routing.record import ANY_GPU, Record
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
            if each.implementation == ledger.OURS:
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
        for each in () if record.use else self._by_form[record.form]:
            options = {**defaults, **each.options}
            if not (
                (each.arch == arch or (arch == ANY_GPU and each.arch != archs.CPU))
                and record.min_size <= each.size <= record.max_size
                and record.admits(options)
            ):
                continue
            try:
                program = self.program(record, arch, options)
            except ValueError:  # a value that the family no longer has
                continue
            if all(program.constants.get(n, v) == v for n, v in {**options, **each.params}.items()):
                if each.hash == program.hash:
                    return MEASURED
                status = STALE
        return status
