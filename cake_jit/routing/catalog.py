"""The families that a process knows, and their forms by name or glob."""

import fnmatch
import functools
from collections.abc import Iterable
from pathlib import Path

from cake_jit import settings
from cake_jit.errors import located, unknown
from cake_jit.jit.choices import Choices, Value
from cake_jit.jit.family import Family, is_glob, matches
from cake_jit.jit.family_file import read_family


class Catalog:
    """A shipped family is read when it is first used."""

    def __init__(self) -> None:
        self._names = list(shipped_families())
        self._families: dict[str, Family] = {}

    def add_family(self, folder: Path) -> None:
        folder = folder.resolve()
        known = self._families.get(folder.name)
        if known and known.folder == folder:
            return
        if folder.name in ("common", *self._names):
            raise ValueError(f"the family name {folder.name!r} is taken; rename {folder}")
        if not (folder / "family.toml").exists():
            raise ValueError(f"templates must name a folder with a family.toml, got {folder}")
        self._families[folder.name] = read_family(folder)
        self._names.append(folder.name)

    def families(self) -> list[Family]:
        return list(map(self._family, self._names))

    def forms(self) -> list[str]:
        return [form for family in self.families() for form in family.forms]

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

    def options_of(self, form: str) -> Choices:
        return self.family_of(form).options_of(form)

    def defaults(self) -> dict[str, dict[str, Value]]:
        """Of each form's options."""
        return {form: self.options_of(form).defaults for form in self.forms()}

    def needs(self, family: Family) -> list[str]:
        """The forms that a family's op calls, and those that their ops call in turn."""
        families, forms = [family], []
        for each in families:
            for pattern in each.needs:
                with located(f"{each.file}: needs"):
                    other, found = self.expand(pattern)
                forms += found
                if other not in families:
                    families.append(other)
        return list(dict.fromkeys(forms))

    def _family(self, name: str) -> Family:
        if name not in self._families:
            # Families are compared by identity, so the first of several threads wins.
            self._families.setdefault(name, read_family(settings.TEMPLATES / name))
        return self._families[name]


@functools.cache
def shipped_families() -> list[str]:
    return sorted(file.parent.name for file in settings.TEMPLATES.glob("*/family.toml"))
