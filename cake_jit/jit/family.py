"""A family of kernels: its sources, forms, options, params and rules."""

import fnmatch
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cake_jit.errors import located
from cake_jit.jit import rules
from cake_jit.jit.choices import Choices, every_combination
from cake_jit.jit.choices import Value as Value

Values = Mapping[str, Value]

SIZES: dict[str, Callable[[Sequence[int]], int]] = {
    "product": math.prod,
    "first": operator.itemgetter(0),
    "last": operator.itemgetter(-1),
}


class Backend(NamedTuple):
    kernel: str
    params: Choices
    rules: Mapping[str, str]  # what a program must satisfy, each with what to say if it does not

    def rules_on(self, names: Collection[str]) -> list[str]:
        """The rules that mention any of these options or params."""
        return [rule for rule in self.rules if not rules.names_in(rule).isdisjoint(names)]


@dataclass(frozen=True, eq=False)
class Family:
    folder: Path
    binding: str
    forms: Mapping[str, Values]  # by full name, the constants that make each
    options: Choices  # of all its forms together
    form_options: Mapping[str, Choices]
    backends: Mapping[str, Backend]
    ops: str | None  # the module that registers its torch ops
    workloads: str | None  # the module, or the file in the folder, that serves `bench` and `tune`
    torch: bool  # whether its op has a PyTorch fallback
    needs: Sequence[str]  # names and globs of the forms that its op's general implementation calls
    size: str  # which of a shape's sizes its routes go by
    arguments: Mapping[str, str]  # the function that checks each, for `is_supported`

    @functools.cached_property
    def file(self) -> Path:
        return self.folder / "family.toml"

    @property
    def name(self) -> str:
        return self.folder.name

    def size_of(self, shape: Sequence[int]) -> int:
        return SIZES[self.size](shape)

    def options_of(self, form: str) -> Choices:
        return self.form_options[form]

    def params_of(self, backend: str) -> Choices:
        if backend not in self.backends:
            raise ValueError(f"{self.name} has no {backend} kernel")
        return self.backends[backend].params

    def broken_rule(
        self, form: str, backend: str, values: Values, only: Collection[str] | None = None
    ) -> str | None:
        """The message of the first rule that these options and params break. `only` narrows."""
        _, params, messages = self.backends[backend]
        names = {**self.forms[form], **self.options.defaults, **params.defaults, **values}
        with located(self.file):
            for rule in messages if only is None else only:
                if not rules.holds(rule, names):
                    return messages[rule]
        return None

    def open_options(self, form: str, backend: str, when: Values) -> list[dict[str, Value]]:
        """Every combination of the options that a rule mentions and `when` leaves open."""
        values = {
            name: choice.values
            for name, choice in self.options_of(form).by_name.items()
            if name not in when and self.backends[backend].rules_on([name])
        }
        return every_combination(**values)

    def usable_options(self, form: str, backend: str, when: Values, params: Values) -> Values:
        """The options of some call that `when` admits and `params` can serve, or a `ValueError`."""
        reason = self.broken_rule(form, backend, {**when, **params})
        if reason is None:
            return when
        for options in self.open_options(form, backend, when):
            if not self.broken_rule(form, backend, {**when, **options, **params}):
                return {**when, **options}
        raise ValueError(reason)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matches(names: Collection[str], pattern: str) -> list[str]:
    """A plain name is spared the compiling of a regex."""
    if is_glob(pattern):
        return fnmatch.filter(names, pattern)
    return [pattern] if pattern in names else []
