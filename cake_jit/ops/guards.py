"""Spares compiled code the guards on this package's own functions, classes and ops.

Dynamo checks at every call that nothing which it inlined has been exchanged. For a patched layer
that is several hundred guards, which take longer than its launches. Those on modules, hooks,
tensors, settings and any state stay.
"""

import contextlib
import functools
import re
from types import ModuleType
from typing import Any

_GLOBAL = re.compile(r"G\['(__import_cake_jit\w*)'\]((?:\.\w+)*)")
# These are Dynamo's internals. In a release that has other ones, the guards stay.
_WHERE_POSSIBLE = contextlib.suppress(AttributeError, KeyError, TypeError)


def skip_own_guards() -> None:
    """For code that Dynamo is tracing."""
    from torch._dynamo.comptime import comptime

    comptime(_prune_after_tracing)


def _prune_after_tracing(context: Any) -> None:
    with _WHERE_POSSIBLE:
        output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        if not any(getattr(hook, "func", None) is _prune for hook in output.cleanup_hooks):
            output.add_cleanup_hook(functools.partial(_prune, output))


def _prune(output: Any) -> None:
    with _WHERE_POSSIBLE:
        for guard in list(output.guards):
            # One that says that two names mean one object holds the second as a keyword.
            other = getattr(guard.create_fn, "keywords", {}).get("source_b")
            names = [guard.name] if other is None else [guard.name, other.name]
            if all(_is_fixed(name, output.global_scope) for name in names):
                output.guards.inner.discard(guard)


def _is_fixed(source: str, scope: dict[str, Any]) -> bool:
    """Whether the expression is a part of our code, or just our name for something imported."""
    match = _GLOBAL.search(source)
    if match is None:
        return False
    value, names = scope[match[1]], match[2].split(".")[1:]
    while names and isinstance(value, ModuleType) and _is_ours(value.__name__):
        value = getattr(value, names.pop(0), None)
    if callable(value) and _is_ours(getattr(value, "__module__", None)):
        return True
    return match[0] == source and not names and (callable(value) or isinstance(value, ModuleType))


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "cake_jit"
