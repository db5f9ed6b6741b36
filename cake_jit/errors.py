"""Exceptions, and how they are worded. Bad arguments raise `TypeError` or `ValueError`."""

import contextlib
from collections.abc import Iterable, Iterator

# To catch in place of `Exception`, which task queues derive their own time-outs from.
ORDINARY = (AttributeError, ImportError, LookupError, OSError, RuntimeError, TypeError, ValueError)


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


class Refusal(Exception):
    """Why `patch` or a plugin leaves a module alone, as its report words it."""


def unknown(kind: str, name: object, known: Iterable[object], list_all: bool = False) -> str:
    """Words the refusal of a name: with the nearest valid one, or else all of them."""
    import difflib

    names = [str(each) for each in known]
    if not names:
        return f"unknown {kind} {name!r}; there are none"
    nearest = difflib.get_close_matches(str(name)[:200], names, n=1, cutoff=0.5)
    if not nearest:
        return f"unknown {kind} {name!r}; choose from {', '.join(names)}"
    choices = f" The choices are {', '.join(names)}" if list_all else ""
    return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?{choices}"


@contextlib.contextmanager
def located(place: object, kind: type[Exception] = RouteError) -> Iterator[None]:
    """Turns a `ValueError` into a `kind` that begins with the file or record that caused it."""
    try:
        yield
    except ValueError as error:
        raise kind(f"{place}: {error}") from None


def reraise_interrupt(error: BaseException) -> None:
    """Lets a signal handler's exception through code that catches `OSError`.

    Servers time a request out by raising `TimeoutError` from a handler. Python picks an `OSError`'s
    subclass by the errno, so a subclass without one came from no system call and no `dlopen`.
    """
    if isinstance(error, OSError) and type(error) is not OSError and error.errno is None:
        raise error


@contextlib.contextmanager
def suppress_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reraise_interrupt(error)


@contextlib.contextmanager
def os_errors_as(kind: type[Exception], failure: str, advice: str = "") -> Iterator[None]:
    """Turns a failed system call into a `kind` that says `failure`, the cause and `advice`."""
    try:
        yield
    except OSError as error:
        reraise_interrupt(error)
        parts = [f"{failure}: {error.strerror or error}", advice]
        raise kind("; ".join(filter(None, parts))) from None
