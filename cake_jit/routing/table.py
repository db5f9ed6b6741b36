"""The routing table: which program serves a form on an architecture at a size."""

import bisect
import fnmatch
import functools
import heapq
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cake_jit import settings
from cake_jit.errors import RouteError, unknown
from cake_jit.jit import arch as archs
from cake_jit.jit.family import Family, Value, assignments, flaw, is_glob, matches, read_family
from cake_jit.jit.program import Program
from cake_jit.routing.record import ANY_GPU, MAX_SIZE, TORCH, Record, RouteFile, read_route_file

MAX_CHAIN = 8  # records in a row that each use another form


@dataclass(frozen=True)
class Route:
    """The program that a record chose, and that record's `min_size` and place."""

    program: Program | None  # None for PyTorch's way
    min_size: int
    source: str
    via: tuple[str, ...] = ()  # the places of the other forms' records that its `use` led to

    @property
    def form(self) -> str:
        """The form that serves, or "torch"."""
        return self.program.form if self.program else TORCH

    @property
    def params(self) -> Mapping[str, Value]:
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


class Layer:
    """Records of one origin, by form and arch. No two of them can tie."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records: dict[tuple[str, str], list[Record]] = defaultdict(list)
        rivals: dict[tuple[str, str, int, bool], list[Record]] = defaultdict(list)
        self.by_form: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            self.by_form[record.form].append(record)
            for arch in record.archs:
                equals = rivals[record.form, arch, record.min_size, bool(record.when)]
                for other in equals:
                    if other.admits(record.when):
                        raise RouteError(
                            f"{other.source} and {record.source} both route {record.form} on "
                            f"{arch} from size {record.min_size}; remove one or change its min_size"
                        )
                equals.append(record)
                self._records[record.form, arch].append(record)

    def records(self, form: str, arch: str) -> list[Record]:
        return self._records.get((form, arch), [])


class Table:
    """The user's records over the shipped ones. A shipped family is read when it is first used.

    `drafts` stand in for the contents of files, shipped or not, to try an edit before it is saved.
    """

    def __init__(self, user_paths: Sequence[Path] = (), drafts: Mapping[Path, str] = {}) -> None:
        self._drafts = {os.path.realpath(path): text for path, text in drafts.items()}
        self._families: dict[str, Family] = {}
        self._shipped: dict[str, Layer] = {}
        self._spans: dict[tuple[Value, ...], Spans] = {}
        self._winners: dict[tuple[Value, ...], list[tuple[int, Record | None]]] = {}
        self._names = list(_shipped_families())
        self.user_files = [file for file in _route_files(user_paths) if not is_shipped(file)]
        files = [self._read(file) for file in self.user_files]
        for file in files:
            for folder in file.templates:
                self._add_family(folder, file.path)
        self._user = Layer(each for file in files for each in file.records(self.expand, True))

    def forms(self) -> list[str]:
        return [form for name in self._names for form in self._family(name).forms]

    def records(self, form: str) -> list[Record]:
        """The user's, then the shipped ones."""
        layers = self._user, self._shipped_layer(self.family_of(form))
        return [record for layer in layers for record in layer.by_form.get(form, ())]

    def layers(self, form: str, arch: str) -> list[list[Record]]:
        """The records for `arch`, in the order that they are tried."""
        names = [arch] if arch == archs.CPU else [arch, ANY_GPU]
        origins = self._user, self._shipped_layer(self.family_of(form))
        return [layer.records(form, name) for layer in origins for name in names]

    def serves(self, form: str, arch: str) -> bool:
        """Whether `form` has a kernel for `arch`, or a record that does without one."""
        return archs.backend(arch) in self.family_of(form).backends or any(self.layers(form, arch))

    def needs(self, family: Family) -> list[str]:
        """The forms that a family's op calls, and those that their ops call in turn."""
        families, forms = [family], []
        for each in families:
            for pattern in each.needs:
                try:
                    other, found = self.expand(pattern)
                except ValueError as error:
                    raise RouteError(f"{each.folder / 'family.toml'}: needs: {error}") from None
                forms += found
                if other not in families:
                    families.append(other)
        return list(dict.fromkeys(forms))

    def validate(self) -> None:
        """Raises `RouteError` if a source file is missing, or a record that some call needs."""
        for name in self._names:
            self.needs(self._family(name))
        for form in self.forms():
            named = {arch for record in self.records(form) for arch in record.archs}
            lacking = self.family_of(form).backends.keys() - set(map(archs.backend, named))
            for arch in sorted(named | lacking):
                for program in self.spans(form, arch, {}).programs[:1]:
                    program.units(arch)
            self.check_uses(form)

    def check_uses(self, form: str) -> None:
        """Raises `RouteError` if `use` leads nowhere under the options that some `when` names."""
        cases: list[tuple[str, dict[str, Value]]] = [(form, {})]
        named: set[str] = set()
        for each, given in cases:
            for record in () if each == TORCH else self.records(each):
                if record.use and record.admits(given):
                    named.update(record.archs)
                    if (case := (record.use, {**given, **record.when})) not in cases:
                        cases.append(case)
        choices = self.family_of(form).options_of(form)
        for arch in sorted(named):
            for _, given in cases if any(self.layers(form, arch)) else ():
                self.spans(form, arch, choices.admitted(given))

    def matching(self, patterns: str | Iterable[str]) -> list[str]:
        """The forms that match globs. The family's name may be left out of one."""
        forms, chosen = self.forms(), set()
        several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        for pattern in patterns if several else [patterns]:
            if not isinstance(pattern, str):
                raise TypeError(f"forms must be names or globs, got {pattern!r}")
            found = fnmatch.filter(forms, pattern) or fnmatch.filter(forms, f"*.{pattern}")
            if pattern in self._names and not found:
                raise ValueError(f"{pattern!r} is a family; its forms are '{pattern}.*'")
            if not found:
                names = forms if "." in pattern else [form.partition(".")[2] for form in forms]
                raise ValueError(unknown("form", pattern, names))
            chosen.update(found)
        return [form for form in forms if form in chosen]

    def expand(self, pattern: str) -> tuple[Family, list[str]]:
        """The forms that a record's name or glob stands for. No other family is read."""
        name = pattern.partition(".")[0]
        if name in self._names and (found := matches(self._family(name).forms, pattern)):
            return self._family(name), found
        if is_glob(name):
            families = " or ".join(f"'{each}.'" for each in self._names)
            raise ValueError(f"form {pattern!r} must begin with its family's name: {families}")
        raise ValueError(unknown("form", pattern, self.forms()))

    def family_of(self, form: str) -> Family:
        if not isinstance(form, str):
            raise TypeError(f"form must be a string, got {form!r}")
        name = form.partition(".")[0]
        if name in self._names and form in self._family(name).forms:
            return self._family(name)
        raise ValueError(unknown("form", form, self.forms()))

    def spans(self, form: str, arch: str, options: Mapping[str, Value]) -> Spans:
        family = self.family_of(form)
        options = family.options_of(form).complete(options)
        key = (form, arch, *options.values())
        if key not in self._spans:
            found = dict(self._resolve(form, arch, options, 0, MAX_SIZE, ()))
            self._spans[key] = Spans(list(found), list(found.values()))
        return self._spans[key]

    def _resolve(
        self,
        form: str,
        arch: str,
        options: Mapping[str, Value],
        low: int,
        high: int,
        chain: tuple[Record, ...],
    ) -> Iterator[tuple[int, Route]]:
        """Each route from `low` to `high`, with its start. The records of `chain` led here."""
        for start, end, record in self._winners_between(form, arch, options, low, high):
            if record is None:
                because = f": {_spell_chain(chain)}" if chain else ""
                raise RouteError(f"no record routes {form} on {arch} at size {start}{because}")
            first, *rest = path = (*chain, record)
            if record.use in ("", TORCH):
                family, backend = self.family_of(form), archs.backend(arch)
                if not record.use:
                    _check_serves(record, family, backend, options)
                program = (
                    None if record.use else Program(family, form, backend, options, record.params)
                )
                via = tuple(each.source for each in rest)
                yield start, Route(program, first.min_size, first.source, via)
            else:
                passed = self._hand_over(path, options, f"{first.form} on {arch} at size {start}")
                yield from self._resolve(record.use, arch, passed, start, end, path)

    def _winners_between(
        self, form: str, arch: str, options: Mapping[str, Value], low: int, high: int
    ) -> Iterator[tuple[int, int, Record | None]]:
        """Each record that wins from `low` to `high`, after its first and last size there."""
        key = (form, arch, *options.values())
        if key not in self._winners:  # every record that uses this form asks again
            layers = self.layers(form, arch)
            admitted = [[each for each in layer if each.admits(options)] for layer in layers]
            self._winners[key] = list(winners(admitted))
        changes, size_of = self._winners[key], operator.itemgetter(0)
        first = bisect.bisect_right(changes, low, key=size_of) - 1
        inside = changes[first : bisect.bisect_right(changes, high, key=size_of)]
        ends = [start - 1 for start, _ in inside[1:]] + [high]
        for (start, record), end in zip(inside, ends, strict=True):
            yield max(start, low), end, record

    def _hand_over(
        self, chain: Sequence[Record], options: Mapping[str, Value], call: str
    ) -> dict[str, Value]:
        """The options of the form that the last record uses."""
        form = chain[-1].use
        choices = self.family_of(form).options_of(form)
        try:
            if any(each.form == form for each in chain):
                raise ValueError("the records form a cycle")
            if len(chain) > MAX_CHAIN:
                raise ValueError(f"the chain of records is longer than the limit of {MAX_CHAIN}")
            return choices.complete(choices.among(options))
        except ValueError as error:
            raise RouteError(f"cannot route {call}: {error}: {_spell_chain(chain)}") from None

    def _family(self, name: str) -> Family:
        if name not in self._families:
            self._families[name] = read_family(settings.TEMPLATES / name)
        return self._families[name]

    def _shipped_layer(self, family: Family) -> Layer:
        if family.name not in self._shipped:
            # The tests check the shipped records' rules, so that every start need not.
            file = settings.ROUTES / f"{family.name}.toml"
            shipped = family.name in _shipped_families()
            records = self._read(file).records(self.expand, False) if shipped else []
            self._shipped[family.name] = Layer(records)
        return self._shipped[family.name]

    def _read(self, file: Path) -> RouteFile:
        return read_route_file(
            file, self._drafts.get(os.path.realpath(file)) if self._drafts else None
        )

    def _add_family(self, folder: Path, named_in: Path) -> None:
        folder = folder.resolve()
        known = self._families.get(folder.name)
        if known and known.folder == folder:
            return
        if folder.name in ("common", *self._names):
            raise RouteError(
                f"{named_in}: the family name {folder.name!r} is taken; rename {folder}"
            )
        if not (folder / "family.toml").exists():
            raise RouteError(
                f"{named_in}: templates must name a folder with a family.toml, got {folder}"
            )
        self._families[folder.name] = read_family(folder)
        self._names.append(folder.name)


def _check_serves(
    record: Record, family: Family, backend: str, options: Mapping[str, Value]
) -> None:
    """Its rules were checked with the defaults of the options that are not in its `when`."""
    changed = family.options.changed({n: v for n, v in options.items() if n not in record.when})
    if changed and (reason := flaw(family, record.form, backend, {**options, **record.params})):
        raise RouteError(
            f"{record.source} cannot serve {' '.join(assignments(changed))}: {reason}; "
            "narrow it with `when`"
        )


def _spell_chain(chain: Sequence[Record]) -> str:
    return "; ".join(f"{each.source} uses {each.use}" for each in chain)


def is_shipped(file: Path) -> bool:
    return Path(os.path.realpath(file)).parent == Path(os.path.realpath(settings.ROUTES))


def winners(layers: list[list[Record]]) -> Iterable[tuple[int, Record | None]]:
    """Sweeps the sizes upwards, and yields each one at which another record takes over."""
    starting: dict[int, list[tuple[int, int, bool, Record]]] = defaultdict(list, {0: []})
    for depth, layer in enumerate(layers):
        for record in layer:
            starting[record.min_size].append((depth, -record.min_size, not record.when, record))
            starting.setdefault(record.max_size + 1, [])
    starting.pop(MAX_SIZE + 1, None)
    live: list[tuple[int, int, bool, Record]] = []  # a heap, with the best first
    previous = None
    for size in sorted(starting):
        for ranked in starting[size]:
            heapq.heappush(live, ranked)
        while live and live[0][-1].max_size < size:
            heapq.heappop(live)
        winner = live[0][-1] if live else None
        if winner is None or winner is not previous:
            yield size, winner
        previous = winner


@functools.cache
def _shipped_families() -> list[str]:
    return sorted(file.parent.name for file in settings.TEMPLATES.glob("*/family.toml"))


def _route_files(paths: Sequence[Path]) -> list[Path]:
    files: dict[str, Path] = {}  # by real path, so that one named twice is read once
    for path in paths:
        try:
            members = sorted(path.iterdir()) if path.is_dir() else None
        except OSError as error:
            if error.errno is None:  # a signal handler's
                raise
            raise RouteError(f"{path}: cannot be read: {error.strerror}") from None
        for file in [path] if members is None else filter(is_route_file, members):
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def is_route_file(file: Path) -> bool:
    """Whether a folder of route files stands for it."""
    return file.suffix.lower() == ".toml" and file.name[0] != "." and file.name != "family.toml"


def current_table() -> Table:
    """The table for `CAKE_JIT_ROUTES`. Its files are read once a process."""
    return _table(settings.variable("CAKE_JIT_ROUTES"))


@functools.cache
def _table(variable: str | None) -> Table:
    return Table(settings.split_paths(variable))


def user_paths() -> list[Path]:
    return settings.split_paths(settings.variable("CAKE_JIT_ROUTES"))


def check_size(size: int) -> int:
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(f"size must be an integer, got {size!r}") from None
    if size < 0:
        raise ValueError(f"size must be at least 0, got {size}")
    return size


def route(form: str, arch: str, size: int, **options: Value) -> Route:
    """The route that a call of `form` takes on `arch` at `size`. Builds nothing."""
    return current_table().spans(form, archs.parse(arch), options).at(check_size(size))
