"""Makes one function see another object under the name of one of its globals.

TRL's heads are globals, which all trainers share. Their callers are not shared: each model has a
`forward` of its own. But by the time of `patch`, mixed precision may have buried that in wrappers
that cannot be rebuilt. So it is changed in place, to code that reads a global of a unique name.
"""

import weakref
from collections.abc import Callable
from types import CodeType, FunctionType

# Each function's own code, and what removes its unique global.
_redirected: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, Callable[[], object]]]
_redirected = weakref.WeakKeyDictionary()


def reader_of(name: str, method: object) -> FunctionType | None:
    """The outermost function under `method` and its decorators that mentions the global `name`."""
    while method is not None:
        function = getattr(method, "__func__", method)
        if isinstance(function, FunctionType) and name in _own_code(function).co_names:
            return function if name in function.__globals__ else None
        method = getattr(method, "__wrapped__", None)
    return None


def redirect(function: FunctionType, name: str, replacement: object) -> None:
    """`replacement` must not refer to `function`, or neither would ever be freed."""
    restore(function)
    code, alias = function.__code__, f"_cake_jit_{id(function):x}"
    function.__globals__[alias] = replacement
    _redirected[function] = code, weakref.finalize(function, function.__globals__.pop, alias)
    names = tuple(alias if each == name else each for each in code.co_names)
    function.__code__ = code.replace(co_names=names)


def restore(function: FunctionType) -> bool:
    """Returns whether it was redirected."""
    if function not in _redirected:
        return False
    function.__code__, forget_alias = _redirected.pop(function)
    forget_alias()
    return True


def _own_code(function: FunctionType) -> CodeType:
    return _redirected[function][0] if function in _redirected else function.__code__
