"""The package's exceptions. Bad arguments raise `TypeError` or `ValueError` instead."""

from collections.abc import Iterable


class CakeJitError(RuntimeError):
    """The base of every error that is not a bad argument."""


class ToolchainError(CakeJitError):
    """A compiler, ninja or the CUDA driver is missing or unsuitable."""


class BuildError(CakeJitError):
    """A program failed to compile, or could not be written to the cache."""


class RouteError(CakeJitError):
    """A route or family file is invalid, or no record serves a call."""


class NotPrebuiltError(CakeJitError):
    """A program is not in the cache, and `CAKE_JIT_NO_COMPILE` forbids building it."""


def unknown(kind: str, name: object, known: Iterable[object], list_all: bool = False) -> str:
    """Words the refusal of a name: with the nearest valid one, or else all of them."""
    import difflib

    names = [str(each) for each in known]
    if not names:
        return f"unknown {kind} {name!r}; there are none"
    nearest = difflib.get_close_matches(str(name)[:200], names, n=1, cutoff=0.5)
    hint = f"choose from {', '.join(names)}"
    if nearest:
        hint = f"did you mean {nearest[0]!r}?" + (f" The choices are {', '.join(names)}" * list_all)
    return f"unknown {kind} {name!r}; {hint}"
