"""What has been measured of each route record."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from cake_jit import settings
from cake_jit.jit import arch as archs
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

    def program(self, record: Record, arch: str) -> Program:
        """With the default for each option that the record leaves open."""
        family = self._table.family_of(record.form)
        return Program(family, record.form, archs.backend(arch), record.when, record.params)

    def status(self, record: Record, arch: str) -> str:
        """Stale means that these params were measured, but only before their hash changed."""
        program, status = self.program(record, arch), COMPILED_ONLY
        for each in self._by_form[record.form]:
            if (
                (each.arch == arch or (arch == ANY_GPU and each.arch != archs.CPU))
                and record.min_size <= each.size <= record.max_size
                and all(
                    program.constants.get(n, v) == v
                    for n, v in {**each.options, **each.params}.items()
                )
            ):
                if each.hash == program.hash:
                    return MEASURED
                status = STALE
        return status
