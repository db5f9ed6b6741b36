"""Route records, and which of several wins at each size."""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cake_jit.errors import RouteError
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Family, Value, Values
from cake_jit.jit.program import Program
from cake_jit.routing import gpu_names

ANY_GPU = "cuda"
TORCH = "torch"
MAX_SIZE = 2**63 - 1

_POWER = re.compile(r"2\s*(?:\^|\*\*)\s*(\d{1,2})")


class Implementation(NamedTuple):
    """What a record leads to, as a value that can be hashed and sorted."""

    use: str
    params: tuple[tuple[str, Value], ...] = ()  # but for defaults, which never change once released

    @classmethod
    def of(cls, program: Program | None, form: str) -> "Implementation":
        if program is None or program.form != form:
            return cls(program.form if program else TORCH)
        changed = program.family.params_of(program.backend).changed(program.params)
        return cls("", tuple(changed.items()))


class Scope(NamedTuple):
    """The GPUs and the numbers of rows that a record is for. By default, all."""

    device: str = ""
    min_rows: int = 0
    max_rows: int = MAX_SIZE  # inclusive
    rows_multiple: int = 1  # a power of two

    @property
    def rank(self) -> tuple[bool, int, str, int, int, int]:
        by_rows = -self.min_rows, self.max_rows, -self.rows_multiple
        return not self.device, *gpu_names.rank(self.device), *by_rows

    @property
    def stated(self) -> dict[str, Value]:
        """The keys that a route file has for it."""
        return {n: v for n, v in self._asdict().items() if v != self._field_defaults[n]}

    def admits(self, gpu: str, rows: int | None) -> bool:
        return self.admits_rows(rows) and (not self.device or gpu_names.matches(self.device, gpu))

    def admits_rows(self, rows: int | None) -> bool:
        """A call that states no rows is admitted only where any number is."""
        if rows is None:
            return self == Scope(self.device)
        return self.min_rows <= rows <= self.max_rows and rows % self.rows_multiple == 0


Rank = tuple[tuple[object, ...], int, bool]


class Record(NamedTuple):
    """For one form. A shared record, whose `form` is a glob or a list, gives one for each."""

    form: str
    archs: tuple[str, ...]
    min_size: int
    max_size: int  # inclusive
    when: Values  # if shared, it may hold the default of an option that `form` lacks
    params: Values
    source: str
    number: int = 0  # in its file, from 1
    shared_by: tuple[str, ...] = ()  # the names and globs of a shared record
    use: str = ""  # in place of params, TORCH or another form
    scope: Scope = Scope()

    @property
    def rank(self) -> Rank:
        """Within a layer, the lowest wins."""
        return self.scope.rank, -self.min_size, not self.when

    def admits(self, options: Values) -> bool:
        """Whether `when` agrees with `options` wherever both name one."""
        return all(options.get(name, value) == value for name, value in self.when.items())

    def overlaps(self, low: int, high: int) -> bool:
        return self.min_size <= high and low <= self.max_size

    def program(self, family: Family, arch: str) -> Program:
        """For the default options, or else for others that the record can serve."""
        backend = archs.backend(arch)
        options = family.usable_options(self.form, backend, self.when, self.params)
        return Program(
            family, self.form, backend, family.options_of(self.form).among(options), self.params
        )


def group_by_form(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Raises `RouteError` if two of the records could tie."""
    by_form: dict[str, list[Record]] = {}
    by_rank: dict[tuple[object, ...], list[Record]] = defaultdict(list)
    for record in records:
        by_form.setdefault(record.form, []).append(record)
        for arch in record.archs:
            equals = by_rank[record.form, arch, record.rank]
            for other in equals:
                if other.admits(record.when):
                    raise RouteError(
                        f"{other.source} and {record.source} both route {record.form} on "
                        f"{arch} from size {record.min_size}; remove one or change its min_size"
                    )
            equals.append(record)
    return by_form


def winners(layers: Sequence[Sequence[Record]]) -> list[tuple[int, int, Record | None]]:
    """Sweeps all sizes upwards. Gives each run's first and last size, and its winner."""
    starting: dict[int, list[tuple[int, Rank, int, Record]]] = {0: []}
    for depth, layer in enumerate(layers):
        for index, record in enumerate(layer):
            starting.setdefault(record.min_size, []).append((depth, record.rank, index, record))
            starting.setdefault(record.max_size + 1, [])
    live: list[tuple[int, Rank, int, Record]] = []  # a heap, with the best first
    runs: list[tuple[int, int, Record | None]] = []
    for start, stop in itertools.pairwise(sorted({*starting, MAX_SIZE + 1})):
        for ranked in starting[start]:
            heapq.heappush(live, ranked)
        while live and live[0][-1].max_size < start:
            heapq.heappop(live)
        winner = live[0][-1] if live else None
        if runs and runs[-1][-1] is winner:
            start = runs.pop()[0]
        runs.append((start, stop - 1, winner))
    return runs


def spell_size(size: int) -> str:
    return f"2^{size.bit_length() - 1}" if size >= 1024 and size.bit_count() == 1 else str(size)


def parse_archs(value: object) -> tuple[str, ...]:
    words = archs.split(value)
    return tuple(dict.fromkeys(ANY_GPU if w.lower() == ANY_GPU else archs.parse(w) for w in words))


def parse_multiple(value: object, name: str) -> int:
    multiple = parse_size(value, name)
    if multiple.bit_count() != 1:
        raise ValueError(f"{name} must be a power of two, got {value!r}")
    return multiple


def parse_size(value: object, name: str) -> int:
    """Reads `1048576`, `"1_048_576"` or `"2^20"`."""
    size = value
    if isinstance(value, float) and value.is_integer():
        size = int(value)
    elif isinstance(value, str):
        if power := _POWER.fullmatch(value.strip()):
            size = 2 ** int(power[1])
        elif re.fullmatch(r"\d{1,19}(_\d{1,19}){0,19}", value.strip()):
            size = int(value)
    if type(size) is not int or not 0 <= size <= MAX_SIZE:
        raise ValueError(f'{name} must be a whole number below 2^63, such as "2^20", got {value!r}')
    return size
