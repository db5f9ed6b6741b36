"""A family's `family.toml`: its sources, forms, options and params."""

import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cake_jit import textfile
from cake_jit.errors import RouteError, unknown
from cake_jit.textfile import expect_keys, expect_table

FORMAT_VERSION = 1
BACKENDS = ("cuda", "cpu")

Value = bool | int | str

# Names and string values end up in generated source, so they are held to this.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
# Options are passed as keywords, to functions that have these of their own.
_SIZES: dict[str, Callable[[Sequence[int]], int]] = {
    "product": math.prod,
    "first": lambda shape: shape[0],
    "last": lambda shape: shape[-1],
}
_ARGUMENT_NAMES = {"arch", "check", "device", "form", "forms", "jobs", "record", "shape", "size"}


class Choice(NamedTuple):
    """The legal values of an option or param."""

    values: tuple[Value, ...]
    default: Value

    def admits(self, value: object) -> bool:
        return type(value) is type(self.default) and value in self.values  # True is not 1


class Choices(NamedTuple):
    """A family's or a form's options, or a backend's params."""

    kind: str
    by_name: Mapping[str, Choice]
    form: str = ""
    lacking: Collection[str] = ()  # the options that only its family's other forms have

    @property
    def defaults(self) -> dict[str, Value]:
        return {name: choice.default for name, choice in self.by_name.items()}

    def among(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """The given values that are for these choices."""
        return {name: value for name, value in given.items() if name in self.by_name}

    def admitted(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """The given values that are legal for these choices."""
        return {n: v for n, v in self.among(given).items() if self.by_name[n].admits(v)}

    def changed(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """The given values that are not the defaults."""
        return {
            n: given[n] for n, default in self.defaults.items() if given.get(n, default) != default
        }

    def check(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if name in self.lacking:
                raise ValueError(f"{self.form} has no option {name!r}; only other forms have it")
            if name not in self.by_name:
                raise ValueError(unknown(self.kind, name, self.by_name))
            if not self.by_name[name].admits(value):
                legal = ", ".join(map(literal, self.by_name[name].values))
                raise ValueError(f"{self.kind} {name} must be one of {legal}, got {value!r}")

    def read(self, name: str, text: str) -> Value:
        """A value as it is typed on a command line or in a usage record."""
        values = self.by_name[name].values if name in self.by_name else ()
        typed = text.strip().strip("\"'").lower()
        value = next((each for each in values if spelling(each).lower() == typed), text)
        self.check({name: value})
        return value

    def complete(self, given: Mapping[str, Any]) -> dict[str, Value]:
        """Checks the given values and fills in the defaults."""
        self.check(given)
        return {name: given.get(name, choice.default) for name, choice in self.by_name.items()}


class Backend(NamedTuple):
    kernel: str
    params: Choices
    rules: Mapping[str, str]  # what params must satisfy, each with what to say if they do not


@dataclass(frozen=True, eq=False)
class Family:
    folder: Path
    binding: str
    forms: Mapping[str, Mapping[str, Value]]  # by full name, the constants that make each
    options: Choices  # of all its forms together
    form_options: Mapping[str, Choices]
    backends: Mapping[str, Backend]
    ops: str | None  # the module that registers its torch ops
    workloads: str | None  # the module, or the file in the folder, that serves `bench` and `tune`
    torch: bool  # whether its op can also do the work PyTorch's way
    needs: tuple[str, ...]  # names and globs of the forms that its op calls on its general way
    size: str  # which of a shape's sizes its routes go by
    arguments: Mapping[str, str]  # the function that checks each, for `is_supported`

    @property
    def name(self) -> str:
        return self.folder.name

    def size_of(self, shape: Sequence[int]) -> int:
        return _SIZES[self.size](shape)

    def options_of(self, form: str) -> Choices:
        return self.form_options[form]


def owner_of(option: str, choices: Sequence[Choices]) -> Choices:
    """The first of several forms' options to include this one. It is an error if none does."""
    for each in choices:
        if option in each.by_name:
            return each
    if not any(option in each.lacking for each in choices):
        names = {name for each in choices for name in each.by_name}
        raise ValueError(unknown("option", option, sorted(names)))
    if len({each.form for each in choices}) == 1:
        choices[0].check({option: None})
    raise ValueError(f"none of the chosen forms has the option {option!r}")


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matches(names: Collection[str], pattern: str) -> list[str]:
    """A plain name is spared the compiling of a regex."""
    if is_glob(pattern):
        return fnmatch.filter(names, pattern)
    return [pattern] if pattern in names else []


def read_patterns(value: object, key: str) -> list[str]:
    patterns: list[Any] = value if isinstance(value, list) else [value]
    if not patterns or not all(isinstance(each, str) for each in patterns):
        raise ValueError(f"{key} must be a name, a glob or a list of them, got {value!r}")
    return patterns


def spelling(value: Value) -> str:
    return value if isinstance(value, str) else str(value).lower()


def assignments(values: Mapping[str, Value]) -> list[str]:
    return [f"{name}={spelling(value)}" for name, value in values.items()]


def literal(value: Value) -> str:
    """A checked value as both TOML and C++ spell it."""
    return f'"{value}"' if isinstance(value, str) else spelling(value)


def flaw(
    family: Family, form: str, backend: str, values: Mapping[str, Value], only: Collection[str] = ()
) -> str | None:
    """The first rule that these options and params break, or None. `only` narrows the rules."""
    from cake_jit.jit.rules import holds

    defaults = family.options.defaults | family.backends[backend].params.defaults
    names = {**family.forms[form], **defaults, **values}
    try:
        rules = family.backends[backend].rules
        return next((rules[rule] for rule in only or rules if not holds(rule, names)), None)
    except ValueError as error:
        raise RouteError(f"{family.folder / 'family.toml'}: {error}") from None


def read_family(folder: Path) -> Family:
    file = folder / "family.toml"
    try:
        return _parse(folder, textfile.parse_toml(textfile.read_text(file), FORMAT_VERSION))
    except ValueError as error:
        raise RouteError(f"{file}: {error}") from None


def _parse(folder: Path, document: dict[str, Any]) -> Family:
    optional = ["options", "ops", "workloads", "torch", "needs", "size", "arguments", *BACKENDS]
    expect_keys(document, ["version", "binding", "forms"], optional)
    forms = {
        f"{_name(folder.name)}.{_name(form)}": {
            _name(name): _value(value) for name, value in expect_table(constants, form).items()
        }
        for form, constants in expect_table(document["forms"], "forms").items()
    }
    backends = {}
    for name in BACKENDS:
        if name in document:
            table = expect_table(document[name], name)
            expect_keys(table, ["kernel"], ["params", "rules"])
            rules = {
                str(rule): str(text)
                for text, rule in expect_table(table.get("rules", {}), "rules").items()
            }
            backends[name] = Backend(
                str(table["kernel"]), _choices("param", table.get("params")), rules
            )
    options = _choices("option", document.get("options"), ["forms"])
    for constants, backend in itertools.product(forms.values(), backends.values()):
        names = [*constants, *options.by_name, *backend.params.by_name]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"{twice} names more than one constant, option or param")
    if taken := sorted(_ARGUMENT_NAMES & options.by_name.keys()):
        raise ValueError(f"an option cannot be named {taken[0]}, as an argument beside it is")
    ops, workloads = (_module(document.get(key)) for key in ("ops", "workloads"))
    if not isinstance(torch := document.get("torch", False), bool):
        raise ValueError(f"torch must be true or false, got {torch!r}")
    listed = document.get("needs", [])
    needs = () if listed == [] else tuple(read_patterns(listed, "needs"))
    if (size := str(document.get("size", "product"))) not in _SIZES:
        raise ValueError(unknown("size", size, list(_SIZES), list_all=True))
    by_form = _form_options(forms, options, document.get("options") or {})
    binding = str(document["binding"])
    arguments = {
        _name(name): str(_module(check))
        for name, check in expect_table(document.get("arguments", {}), "arguments").items()
    }
    return Family(
        folder,
        binding,
        forms,
        options,
        by_form,
        backends,
        ops,
        workloads,
        torch,
        needs,
        size,
        arguments,
    )


def _form_options(
    forms: Collection[str], options: Choices, tables: Mapping[str, Any]
) -> dict[str, Choices]:
    short = {form.partition(".")[2]: form for form in forms}
    owners: dict[str, set[str]] = {name: set() for name in tables if "forms" in tables[name]}
    for name in owners:
        for pattern in read_patterns(tables[name]["forms"], f"the forms of {name}"):
            if not (found := matches(short, pattern)):
                raise ValueError(f"option {name}: {unknown('form', pattern, short)}")
            owners[name].update(found)
    by_form = {}
    for each, form in short.items():
        lacking = [name for name in owners if each not in owners[name]]
        by_name = {name: choice for name, choice in options.by_name.items() if name not in lacking}
        by_form[form] = Choices(options.kind, by_name, form, lacking)
    return by_form


def _module(name: object) -> str | None:
    return None if name is None else ".".join(map(_name, str(name).split(".")))


def _choices(kind: str, table: object, optional: Collection[str] = ()) -> Choices:
    by_name = {}
    for name, fields in expect_table(table or {}, f"{kind}s").items():
        expect_keys(expect_table(fields, name), ["values", "default"], optional)
        if not isinstance(fields["values"], list):
            raise ValueError(f"the values of {name} must be a list")
        choice = Choice(tuple(map(_value, fields["values"])), fields["default"])
        if not all(map(choice.admits, [choice.default, *choice.values])):
            raise ValueError(f"the values of {name} must be of one type and include its default")
        by_name[_name(name)] = choice
    return Choices(kind, by_name)


def _name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} must be made of letters, digits and underscores")
    return name


def _value(value: object) -> Value:
    if isinstance(value, str):
        return _name(value)
    if isinstance(value, int) and abs(value) < 2**31:
        return value
    raise ValueError(f"{value!r} must be a Boolean, a 32-bit integer or a name")
