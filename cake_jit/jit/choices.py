"""Options and params: their legal values, and how those are spelt."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cake_jit.errors import unknown

Value = bool | int | str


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


def every_combination(**values: Sequence[Value]) -> list[dict[str, Value]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def spelling(value: Value) -> str:
    return value if isinstance(value, str) else str(value).lower()


def assignments(values: Mapping[str, Value]) -> list[str]:
    return [f"{name}={spelling(value)}" for name, value in values.items()]


def literal(value: Value) -> str:
    """A checked value as both TOML and C++ spell it."""
    return f'"{value}"' if isinstance(value, str) else spelling(value)
