"""Reads and checks a `family.toml`."""

import itertools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cake_jit import textfile
from cake_jit.errors import located, unknown
from cake_jit.jit.choices import Choice, Choices, Value
from cake_jit.jit.family import SIZES, Backend, Family, matches
from cake_jit.textfile import expect_keys, expect_patterns, expect_table

FORMAT_VERSION = 1
BACKENDS = ("cuda", "cpu")

# Names and string values end up in generated source, so they are held to this.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
# Options are passed as keywords, to functions that have these of their own.
_ARGUMENT_NAMES = {"arch", "check", "device", "form", "forms", "jobs", "record", "shape", "size"}


def read_family(folder: Path) -> Family:
    file = folder / "family.toml"
    with located(file):
        family = _parse(folder, textfile.parse_toml(textfile.read_text(file), FORMAT_VERSION))
        _check(family)
    return family


def _parse(folder: Path, document: dict[str, Any]) -> Family:
    optional = ["options", "ops", "workloads", "torch", "needs", "size", "arguments", *BACKENDS]
    expect_keys(document, ["version", "binding", "forms"], optional)
    forms = {
        f"{_name(folder.name)}.{_name(form)}": {
            _name(name): _value(value) for name, value in expect_table(constants, form).items()
        }
        for form, constants in expect_table(document["forms"], "forms").items()
    }
    options = _choices("option", document.get("options"), ["forms"])
    arguments = expect_table(document.get("arguments", {}), "arguments")
    needs = document.get("needs", [])
    return Family(
        folder=folder,
        binding=str(document["binding"]),
        forms=forms,
        options=options,
        form_options=_form_options(forms, options, document.get("options") or {}),
        backends={name: _backend(name, document[name]) for name in BACKENDS if name in document},
        ops=_module(document.get("ops")),
        workloads=_module(document.get("workloads")),
        torch=document.get("torch", False),
        needs=[] if needs == [] else expect_patterns(needs, "needs"),
        size=str(document.get("size", "product")),
        arguments={_name(name): str(_module(check)) for name, check in arguments.items()},
    )


def _check(family: Family) -> None:
    for constants, backend in itertools.product(family.forms.values(), family.backends.values()):
        names = [*constants, *family.options.by_name, *backend.params.by_name]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"{twice} names more than one constant, option or param")
    if taken := sorted(_ARGUMENT_NAMES & family.options.by_name.keys()):
        raise ValueError(f"an option cannot be named {taken[0]}, as an argument beside it is")
    if not isinstance(family.torch, bool):
        raise ValueError(f"torch must be true or false, got {family.torch!r}")
    if family.size not in SIZES:
        raise ValueError(unknown("size", family.size, SIZES, list_all=True))


def _backend(name: str, table: Any) -> Backend:
    expect_keys(expect_table(table, name), ["kernel"], ["params", "rules"])
    rules = {
        str(rule): text for text, rule in expect_table(table.get("rules", {}), "rules").items()
    }
    return Backend(str(table["kernel"]), _choices("param", table.get("params")), rules)


def _form_options(
    forms: Collection[str], options: Choices, tables: Mapping[str, Any]
) -> dict[str, Choices]:
    short = {form.partition(".")[2]: form for form in forms}
    owners: dict[str, set[str]] = {name: set() for name in tables if "forms" in tables[name]}
    for name in owners:
        for pattern in expect_patterns(tables[name]["forms"], f"the forms of {name}"):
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
