"""Lets a signal handler's exception through code that catches `OSError`.

Servers time a request out by raising `TimeoutError` from a handler, and that is an `OSError` too.
"""

from types import TracebackType

# To catch in place of `Exception`, which task queues derive their own time-outs from.
ORDINARY_ERRORS = (
    AttributeError,
    ImportError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def reraise(error: BaseException) -> None:
    """Raises `error` again if it is an `OSError` that no system call or `dlopen` can have caused.

    Python picks the subclass by the errno, so a subclass without one was raised by Python code.
    """
    if isinstance(error, OSError) and type(error) is not OSError and error.errno is None:
        raise error


class suppress_os_errors:
    """Like `contextlib.suppress(OSError)`, except that a signal handler's gets through."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if not isinstance(error, OSError):
            return False
        reraise(error)
        return True
