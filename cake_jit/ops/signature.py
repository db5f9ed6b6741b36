"""A function's parameters as the arguments of a torch op, which are only tensors and scalars.

A named tuple of settings stands for its fields, and an `Activation` for its kind and its numbers.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.activation import ADJUSTMENTS, Activation, as_activation
from cake_jit.ops.arguments import expect_flags
from cake_jit.scalars import as_builtin, as_number

ACTIVATION = "str activation, float gate_scale, float alpha, float? limit, float up_offset"
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    bool: "bool",
    list[bool]: "bool[]",
    int: "int",
    int | None: "int?",
    int | torch.SymInt: "SymInt",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
    Activation: "Activation",
    Activation | str: "Activation",
}


class _Parameter(NamedTuple):
    name: str
    type: str  # as a schema spells it; empty for a named tuple
    fields: tuple["_Parameter", ...] = ()
    make: Any = None


class Signature:
    """Follows from the function's annotations."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = _parameters_of(function)
        self.names = [each.name for each in self.parameters]
        self.tensors = [i for i, each in enumerate(self.parameters) if "Tensor" in each.type]

    def schema(self, optional: Collection[str] = ()) -> str:
        """The arguments, in the function's order."""
        return ", ".join(
            ACTIVATION
            if type == "Activation"
            else f"{type}{'?' if name in optional else ''} {name}"
            for parameter in self.parameters
            for name, type, *_ in parameter.fields or [parameter]
        )

    def checked(self, args: Sequence[Any]) -> list[Any]:
        """With each number, flag and activation checked, and made Python's own."""
        return [_checked(each, value) for each, value in zip(self.parameters, args, strict=True)]

    def by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for parameter, value in zip(self.parameters, args, strict=True):
            _spread(parameter, value, named)
        return named

    def from_names(self, named: dict[str, Any]) -> tuple[Any, ...]:
        """A field that is missing has its default, and anything else is None."""
        if "activation" in named:
            named["activation"] = _activation(named["activation"], *map(named.get, ADJUSTMENTS))
        return tuple(
            make(**{each.name: named[each.name] for each in fields if each.name in named})
            if fields
            else named.get(name)
            for name, _, fields, make in self.parameters
        )


def names_in(arguments: str) -> list[str]:
    return [each.split()[-1] for each in arguments.split(",")]


def returns_of(function: Callable[..., Any]) -> str:
    """A None in a tuple of tensors becomes one with no elements."""
    returned = function.__annotations__["return"]
    if returned in _SCHEMA_TYPES:
        return _SCHEMA_TYPES[returned]
    members = returned._fields if hasattr(returned, "_fields") else returned.__args__
    return f"({', '.join('Tensor' for _ in members)})"


def _parameters_of(annotated: Any) -> tuple[_Parameter, ...]:
    return tuple(
        _Parameter(name, "", _parameters_of(type), type)
        if hasattr(type, "_fields")
        else _Parameter(name, _SCHEMA_TYPES[type])
        for name, type in annotated.__annotations__.items()
        if name != "return"
    )


def _checked(parameter: _Parameter, value: Any) -> Any:
    name, type, fields, make = parameter
    if fields:
        return make(*[_checked(field, each) for field, each in zip(fields, value, strict=True)])
    if type == "float" or (type == "float?" and value is not None):
        return as_number(name, value)
    if type == "bool":
        expect_flags(**{name: value})
        return bool(value)
    if type == "Activation":
        return as_activation(value)
    return as_builtin(value) if type in ("int", "int?") else value


def _spread(parameter: _Parameter, value: Any, named: dict[str, Any]) -> None:
    if parameter.fields:
        for field, each in zip(parameter.fields, value, strict=True):
            _spread(field, each, named)
    elif parameter.type == "Activation":
        named["activation"] = value.kind
        named.update({name: getattr(value, name) for name in ADJUSTMENTS})
    else:
        named[parameter.name] = value


@functools.lru_cache(256)
def _activation(kind: str, *numbers: Any) -> Activation:
    return Activation(kind, **dict(zip(ADJUSTMENTS, numbers, strict=True)))
