"""A function's parameters as the arguments of a torch op, which are only tensors and scalars.

A named tuple of settings stands for its fields, and an `Activation` for its kind and its numbers.

The conversions are generated, as a dataclass's methods are. A loop over the parameters would take
as long as the launch, and Dynamo would guard each entry that it read at every compiled call.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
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
# By type, the expression that checks a value and makes it Python's own.
_CHECKS = {
    "float": "as_number({name!r}, {value})",
    "float?": "None if {value} is None else as_number({name!r}, {value})",
    "bool": "_as_flag({name!r}, {value})",
    "int": "as_builtin({value})",
    "int?": "as_builtin({value})",
    "Activation": "as_activation({value})",
}
_JOINED_ACTIVATION = f"_activation_of(activation, {', '.join(ADJUSTMENTS)})"

Conversion = Callable[..., tuple[Any, ...]]


class _Parameter(NamedTuple):
    name: str
    type: str  # as a schema spells it; empty for a named tuple
    fields: tuple["_Parameter", ...] = ()
    make: Any = None


class Signature:
    """Follows from the function's annotations.

    Attributes:
        checked: Takes the function's arguments, and returns them with each number, flag and
            activation checked.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = _parameters_of(function)
        self.names = [each.name for each in self.parameters]
        self.tensors = [i for i, each in enumerate(self.parameters) if "Tensor" in each.type]
        self.checked = self._generate(self.names, [_checked(each) for each in self.parameters])

    def schema(self, optional: Collection[str] = ()) -> str:
        """The arguments, in the function's order."""
        return ", ".join(
            ACTIVATION
            if type == "Activation"
            else f"{type}{'?' if name in optional else ''} {name}"
            for parameter in self.parameters
            for name, type, *_ in parameter.fields or [parameter]
        )

    def flattener(self, names: Sequence[str]) -> Conversion:
        """From the function's arguments to a torch op's `names`. One that it lacks is None."""
        values = {}
        for parameter in self.parameters:
            for each, value in _leaves(parameter):
                values[each.name] = value
                if each.type == "Activation":
                    values["activation"] = f"{value}.kind"
                    values |= {name: f"{value}.{name}" for name in ADJUSTMENTS}
        return self._generate(self.names, [values.get(name, "None") for name in names])

    def unflattener(self, names: Sequence[str], keywords: Mapping[str, object] = {}) -> Conversion:
        """The reverse. What is not among `names` may be given by keyword.

        Its default is that in `keywords`, or else a field's own, or else None. A keyword that the
        function lacks is ignored.
        """
        defaults: dict[str, object] = {}
        results = []
        for parameter in self.parameters:
            values = []
            for name, type, *_ in parameter.fields or [parameter]:
                is_spread = type == "Activation" and name in names
                values.append(_JOINED_ACTIVATION if is_spread else name)
                if name not in names:
                    own = parameter.make._field_defaults if parameter.fields else {}
                    defaults[name] = keywords.get(name, own.get(name))
            results.append(_made(parameter, values))
        by_keyword = ["*", *defaults] if defaults else []
        conversion = self._generate([*names, *by_keyword, "**unknown"], results)
        conversion.__kwdefaults__ = defaults
        return conversion

    def _generate(self, parameters: Sequence[str], results: Sequence[str]) -> Conversion:
        known = _HELPERS | {
            f"make_{each.name}": each.make for each in self.parameters if each.fields
        }
        text = f"lambda {', '.join(parameters)}: ({', '.join(results)},)"
        conversion: Conversion = eval(f"lambda {', '.join(known)}: {text}")(**known)
        return conversion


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


def _leaves(parameter: _Parameter) -> list[tuple[_Parameter, str]]:
    """It or its fields, each with the expression for its value."""
    fields = [(each, f"{parameter.name}[{i}]") for i, each in enumerate(parameter.fields)]
    return fields or [(parameter, parameter.name)]


def _checked(parameter: _Parameter) -> str:
    checks = [
        _CHECKS.get(each.type, "{value}").format(name=each.name, value=value)
        for each, value in _leaves(parameter)
    ]
    return _made(parameter, checks)


def _made(parameter: _Parameter, values: list[str]) -> str:
    return f"make_{parameter.name}({', '.join(values)})" if parameter.fields else values[0]


def _as_flag(name: str, value: object) -> bool:
    expect_flags(**{name: value})
    return bool(value)


@functools.lru_cache(256)
def _activation_of(kind: str, *numbers: Any) -> Activation:
    return Activation(kind, **dict(zip(ADJUSTMENTS, numbers, strict=True)))


_HELPERS = {
    each.__name__: each for each in (as_number, as_builtin, _as_flag, as_activation, _activation_of)
}
