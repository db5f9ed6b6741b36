"""The routing table: which program serves a form on an architecture at a size."""

import bisect
import functools
import itertools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cake_jit import settings
from cake_jit.errors import RouteError, located
from cake_jit.jit import arch as archs
from cake_jit.jit.choices import Choices, assignments
from cake_jit.jit.family import Value, Values
from cake_jit.jit.program import Program
from cake_jit.routing import catalog, gpu_names
from cake_jit.routing.cases import Case, Cases
from cake_jit.routing.record import ANY_GPU, MAX_SIZE, TORCH, Record, group_by_form, winners
from cake_jit.routing.route_file import RouteFile, files_in, is_shipped

MAX_CHAIN = 8  # records in a row that each use another form


@dataclass(frozen=True)
class Route:
    """The program that a record chose, and that record's `min_size` and place."""

    program: Program | None  # None for the PyTorch fallback
    min_size: int
    source: str
    via: tuple[str, ...] = ()  # the places of the other forms' records that its `use` led to

    @property
    def form(self) -> str:
        """The form that serves, or "torch"."""
        return self.program.form if self.program else TORCH

    @property
    def params(self) -> Values:
        return self.program.params if self.program else {}


class Spans(NamedTuple):
    """A form's routes on one architecture: `routes[i]` serves from `starts[i]` up to the next."""

    starts: list[int]
    routes: list[Route]

    def at(self, size: int) -> Route:
        return self.routes[bisect.bisect_right(self.starts, size) - 1]

    @property
    def programs(self) -> list[Program]:
        return [route.program for route in self.routes if route.program]


class Table(catalog.Catalog):
    """The user's records over the shipped ones.

    `drafts` stand in for the contents of files, shipped or not, to try an edit before it is saved.
    """

    def __init__(self, user_paths: Sequence[Path] = (), drafts: Mapping[Path, str] = {}) -> None:
        super().__init__()
        self._drafts = {os.path.realpath(path): text for path, text in drafts.items()}
        self._shipped: dict[str, dict[str, list[Record]]] = {}  # by family and form
        self._cases: dict[tuple[str, str], Cases] = {}  # by form and arch
        self._spans: dict[tuple[object, ...], Spans] = {}
        self._winners: dict[tuple[object, ...], list[tuple[int, int, Record | None]]] = {}
        self.user_files = [file for file in files_in(user_paths) if not is_shipped(file)]
        files = list(map(self._read, self.user_files))
        for file in files:
            for folder in file.templates:
                with located(file.path):
                    self.add_family(folder)
        self._user = group_by_form(record for file in files for record in file.records(self))

    def records(self, form: str) -> list[Record]:
        return self.user_records(form) + self.shipped_records(form)

    def user_records(self, form: str) -> list[Record]:
        return self._user.get(form, [])

    def shipped_records(self, form: str) -> list[Record]:
        name = self.family_of(form).name
        if name not in catalog.shipped_families():
            return []
        if name not in self._shipped:
            # The tests check the shipped records' rules, so that every start need not.
            file = self._read(settings.ROUTES / f"{name}.toml")
            self._shipped[name] = group_by_form(file.records(self, check_rules=False))
        return self._shipped[name].get(form, [])

    def layers(self, form: str, arch: str) -> list[list[Record]]:
        """The records for `arch`, in the order that they are tried."""
        return [
            [record for record in records if name in record.archs]
            for records in (self.user_records(form), self.shipped_records(form))
            for name in ([arch] if arch == archs.CPU else [arch, ANY_GPU])
        ]

    def serves(self, form: str, arch: str) -> bool:
        """Whether `form` has a kernel for `arch`, or a record that does without one."""
        return archs.backend(arch) in self.family_of(form).backends or any(self.layers(form, arch))

    def broken_rule(self, record: Record, arch: str, options: Values) -> str | None:
        """Why a call with these options passes the record over, if it does."""
        if record.use:
            return None
        family, backend = self.family_of(record.form), archs.backend(arch)
        rules = family.backends[backend].rules_on(options)  # the others hold for any valid record
        if not rules:
            return None
        return family.broken_rule(record.form, backend, {**options, **record.params}, rules)

    def cases(self, form: str, arch: str) -> Cases:
        if (form, arch) not in self._cases:
            forms, scopes = [form], []
            for each in forms:
                records = [record for layer in self.layers(each, arch) for record in layer]
                scopes.append({record.scope for record in records})
                forms += sorted({record.use for record in records} - {"", TORCH, *forms})
            self._cases[form, arch] = Cases(scopes)
        return self._cases[form, arch]

    def spans(
        self, form: str, arch: str, options: Values, gpu: str = "", rows: int | None = None
    ) -> Spans:
        """`gpu` is its name. Without that or `rows`, the records that ask for one are left out."""
        options = self.options_of(form).complete(options)
        return self._spans_of(form, arch, options, self.cases(form, arch).of(gpu, rows))

    def spans_in(self, case: Case, form: str, arch: str, options: Values) -> Spans:
        return self._spans_of(form, arch, self.options_of(form).complete(options), case)

    def programs(
        self, form: str, arch: str, options: Values, gpu: str | None = None
    ) -> list[Program]:
        """All that some size and number of rows lead to, on this GPU or else on any."""
        cases = self.cases(form, arch).every(gpu)
        spans = (self.spans_in(case, form, arch, options) for case in cases)
        return list({each.hash: each for span in spans for each in span.programs}.values())

    def validate(self) -> None:
        """Raises `RouteError` if a source file is missing, or a record that some call needs."""
        for family in self.families():
            self.needs(family)
        for form in self.forms():
            named = {arch for record in self.records(form) for arch in record.archs}
            lacking = self.family_of(form).backends.keys() - set(map(archs.backend, named))
            for arch in sorted(named | lacking):
                for program in self.programs(form, arch, {})[:1]:
                    program.units(arch)
            self.check_uses(form)

    def check_uses(self, form: str) -> None:
        """Raises `RouteError` if `use` leads nowhere under the options that some `when` names."""
        cases: list[tuple[str, Values]] = [(form, {})]
        named: set[str] = set()
        for each, given in cases:
            if each == TORCH:
                continue
            for record in self.records(each):
                if record.use and record.admits(given):
                    named.update(record.archs)
                    if (case := (record.use, {**given, **record.when})) not in cases:
                        cases.append(case)
        for arch in sorted(named):
            if any(self.layers(form, arch)):
                for _, given in cases:
                    self.programs(form, arch, self.options_of(form).admitted(given))

    def _spans_of(self, form: str, arch: str, options: Values, case: Case) -> Spans:
        key = (form, arch, case, *options.values())
        if key not in self._spans:
            found = dict(self._resolve(form, arch, options, case, 0, MAX_SIZE, ()))
            self._spans[key] = Spans(list(found), list(found.values()))
        return self._spans[key]

    def _resolve(
        self,
        form: str,
        arch: str,
        options: Values,
        case: Case,
        low: int,
        high: int,
        chain: Sequence[Record],
    ) -> Iterator[tuple[int, Route]]:
        """Each route from `low` to `high`, with its start. The records of `chain` led here."""
        runs = self._winners_of(form, arch, options, case)
        first = bisect.bisect_left(runs, low, key=operator.itemgetter(1))
        stop = bisect.bisect_right(runs, high, key=operator.itemgetter(0))
        for start, end, record in runs[first:stop]:
            start, end = max(start, low), min(end, high)
            if record is None:
                raise self._unrouted(form, arch, options, start, chain)
            asked, *via = path = [*chain, record]
            if record.use not in ("", TORCH):
                with located(f"cannot route {asked.form} on {arch} at size {start}"):
                    passed = self._hand_over(path, options)
                yield from self._resolve(record.use, arch, passed, case, start, end, path)
                continue
            family, backend = self.family_of(form), archs.backend(arch)
            program = None if record.use else Program(family, form, backend, options, record.params)
            yield start, Route(program, asked.min_size, asked.source, tuple(r.source for r in via))

    def _winners_of(
        self, form: str, arch: str, options: Values, case: Case
    ) -> list[tuple[int, int, Record | None]]:
        key = (form, arch, case, *options.values())
        if key not in self._winners:  # every record that uses this form asks again
            layers = [[r for r in layer if r.scope in case] for layer in self.layers(form, arch)]
            layers = [
                [r for r in layer if r.admits(options) and not self.broken_rule(r, arch, options)]
                for layer in layers
            ]
            self._winners[key] = winners(layers)
        return self._winners[key]

    def _hand_over(self, chain: Sequence[Record], options: Values) -> Values:
        """The options of the form that the last record uses."""
        form = chain[-1].use
        try:
            if any(each.form == form for each in chain):
                raise ValueError("the records form a cycle")
            if len(chain) > MAX_CHAIN:
                raise ValueError(f"the chain of records is longer than the limit of {MAX_CHAIN}")
            return self.options_of(form).complete(self.options_of(form).among(options))
        except ValueError as error:
            raise ValueError(f"{error}: {'; '.join(_links(chain))}") from None

    def _unrouted(
        self, form: str, arch: str, options: Values, size: int, chain: Sequence[Record]
    ) -> RouteError:
        causes = _links(chain)
        for record in itertools.chain(*self.layers(form, arch)):
            if record.admits(options) and record.overlaps(size, size):
                scope = " ".join(assignments(record.scope.stated))
                reason = self.broken_rule(record, arch, options) or f"it is only for {scope}"
                causes.append(f"{record.source} is passed over, as {reason}")
                break
        because = f": {'; '.join(causes)}" if causes else ""
        return RouteError(f"no record routes {form} on {arch} at size {size}{because}")

    def _read(self, file: Path) -> RouteFile:
        return RouteFile(file, self._drafts.get(os.path.realpath(file)) if self._drafts else None)


def _links(chain: Sequence[Record]) -> list[str]:
    return [f"{each.source} uses {each.use}" for each in chain]


def current_table() -> Table:
    """The table for `CAKE_JIT_ROUTES`. Its files are read once a process."""
    return _table(settings.variable("CAKE_JIT_ROUTES"))


@functools.cache
def _table(variable: str | None) -> Table:
    return Table(settings.split_paths(variable))


def check_size(size: Any, name: str = "size") -> int:
    try:
        count = operator.index(size)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {size!r}") from None
    if count < 0:
        raise ValueError(f"{name} must be at least 0, got {count}")
    return count


def take_rows(rows: Value | None, choices: Choices, options: dict[str, Value]) -> int | None:
    """A form's option called `rows` keeps its name: the argument is then moved into `options`."""
    if rows is None:
        return None
    if "rows" in choices.by_name:
        options["rows"] = rows
        return None
    return check_size(rows, "rows")


def route(
    form: str,
    arch: str,
    size: int,
    *,
    device: Value | None = None,
    rows: Value | None = None,
    **options: Value,
) -> Route:
    """The route that a call of `form` takes on `arch` at `size`. Builds nothing.

    `device` is the GPU's name. Without it or `rows`, the records that ask for one are passed over.
    """
    table = current_table()
    gpu = "" if device is None else gpu_names.parse(device, "device")
    count = take_rows(rows, table.options_of(form), options)
    return table.spans(form, archs.parse(arch), options, gpu, count).at(check_size(size))
