"""From a form, a device and a size to a loaded binding."""

from cake_jit import settings
from cake_jit.errors import RouteError
from cake_jit.jit.family import Value
from cake_jit.jit.load import Binding, load_program
from cake_jit.jit.program import Program
from cake_jit.routing.devices import Device, Target, gpu_name, target_of
from cake_jit.routing.table import Route, check_size, current_table, take_rows

_bindings: dict[tuple[str, Target], Binding] = {}


def bind(program: Program, target: Target) -> Binding:
    """Loads a program once for each device."""
    key = program.hash, target
    if key not in _bindings:
        _bindings[key] = load_program(program, *target)
    return _bindings[key]


def load(
    form: str, device: Device, size: int, *, rows: Value | None = None, **options: Value
) -> Binding:
    """The binding of the program that `form` is routed to on `device` at `size` and `rows`.

    It is built if no cache has it. Look-ups take some microseconds, so keep the result.
    """
    target = target_of(device)
    route = _route(form, target, size, rows, options)
    if route.program is None:
        raise RouteError(
            f"{route.source} routes {form} on {target.arch} at size {size} to torch, which has no "
            "binding; call the family's op"
        )
    return bind(route.program, target)


def find(
    form: str, device: Device, size: int, *, rows: Value | None = None, **options: Value
) -> tuple[str, Binding] | None:
    """As `load`, for an op: the form that serves with its binding, or None for the fallback."""
    target = target_of(device)
    program = _route(form, target, size, rows, options).program
    return (program.form, bind(program, target)) if program else None


def _route(
    form: str, target: Target, size: int, rows: Value | None, options: dict[str, Value]
) -> Route:
    table = current_table()
    count = take_rows(rows, table.options_of(form), options)
    route = table.spans(form, target.arch, options, gpu_name(target), count).at(check_size(size))
    if settings.variable("CAKE_JIT_RECORD"):
        from cake_jit.routing import usage

        usage.note(usage.Use(form, table.options_of(form).complete(options)))
    return route
