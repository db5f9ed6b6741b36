"""Describes all that a program can name. Run it with a release installed to record that release.

usage: python tests/released/surface.py > tests/fixtures/surface_v1.json
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import re
import tomllib
from pathlib import Path
from unittest import mock

import torch

import cake_jit
from cake_jit import cli

ROOT = Path(cake_jit.__file__).parents[1]


def surface():
    """By kind, sorted statements that must stay true."""
    kinds = {"python": _python(), "ops": _ops(), "flags": _flags(), "families": _families()}
    kinds["variables"] = _variables()
    return {kind: sorted(set(statements)) for kind, statements in kinds.items()}


def _python():
    later = [cake_jit.losses] if hasattr(cake_jit, "losses") else []  # than the first release
    for module in (cake_jit, cake_jit.nn, cake_jit.reference, *later):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            yield label
            if isinstance(value, type):
                yield from _members(label, value)
            if not (isinstance(value, type) and issubclass(value, Exception)):
                yield from _parameters(label, value)


def _members(label, kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    own = [name for each in kind.__mro__ if "cake_jit" in each.__module__ for name in vars(each)]
    names = {*own, *(field.name for field in fields)}
    yield from (f"{label}.{name}" for name in names if not name.startswith("_"))
    yield from (f"{label} is a {base.__name__}" for base in kind.__mro__[1:])


def _parameters(label, function):
    for i, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind is each.VAR_KEYWORD:
            yield f"{label}(**)"
        elif each.kind is each.KEYWORD_ONLY:
            yield f"{label}(*, {each.name}{default})"
        else:
            yield f"{label}({i}: {each.name}{default})"


def _ops():
    for name in cake_jit.__all__:
        getattr(cake_jit, name)
    schemas = torch._C._jit_get_all_schemas()
    for schema in (str(each) for each in schemas if each.name.startswith("cake_jit::")):
        yield schema
        yield re.sub(r", \*(, int \w+=\d+)+\)", ")", schema)  # a call may leave these out


def _flags():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args,
        mock.patch("signal.signal"),
        contextlib.suppress(LookupError),
    ):
        parse_args.side_effect = LookupError
        cli.main(list(cli._COMMANDS))  # only the commands that are named get their flags
    return _flags_of(parse_args.call_args.args[0])


def _flags_of(parser):
    yield parser.prog
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from _flags_of(command)
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"{parser.prog} {flag}"
            yield from (f"{parser.prog} {flag}={each}" for each in action.choices or ())


def _families():
    for file in ROOT.glob("csrc_templates/*/family.toml"):
        name, family = file.parent.name, tomllib.loads(file.read_text())
        yield from (f"form {name}.{form}" for form in family["forms"])
        tables = {"option": family.get("options", {})}
        tables |= {f"{k} param": family.get(k, {}).get("params", {}) for k in ("cpu", "cuda")}
        for kind, choices in tables.items():
            for key, choice in choices.items():
                yield f"{name} {kind} {key}: {choice['values']}, by default {choice['default']}"


def _variables():
    text = "".join(file.read_text() for file in ROOT.glob("docs/*.md"))
    return re.findall(r"CAKE_JIT_[A-Z][A-Z_]*", text)


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
