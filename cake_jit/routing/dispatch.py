"""From a form, a device and a size to a loaded binding."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cake_jit import settings
from cake_jit.jit.family import Value
from cake_jit.jit.load import Binding, load_program
from cake_jit.jit.program import Program
from cake_jit.routing.devices import Target, target_of
from cake_jit.routing.table import check_size, current_table

if TYPE_CHECKING:
    from cake_jit.routing.devices import Device

_bindings: dict[tuple[str, Target], Binding] = {}


def bind(program: Program, target: Target) -> Binding:
    """Loads a program once for each device."""
    key = program.hash, target
    if key not in _bindings:
        _bindings[key] = load_program(program, *target)
    return _bindings[key]


def load(form: str, device: Device, size: int, **options: Value) -> Binding:
    """The binding of the program that `form` is routed to on `device` at `size`.

    It is built if no cache has it. Look-ups take some microseconds, so keep the result.
    """
    target = target_of(device)
    route = current_table().spans(form, target.arch, options).at(check_size(size))
    if record := settings.path("CAKE_JIT_RECORD"):
        from cake_jit.routing import usage

        usage.note(record, route.program)
    return bind(route.program, target)
