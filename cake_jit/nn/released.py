"""Opens the patched models that version 0.1.0 pickled.

There, one object was both the method and the patch, and held its module.
"""

import functools
import inspect
from typing import Any

from cake_jit.nn.base import Patch
from cake_jit.nn.install import bind, register

ATTRIBUTE = "_cake_jit_replacements"  # which such a module keeps, unread, until `unpatch`
_READ_BY_LIBRARIES = ("__self__", "__func__", "__name__", "__code__")


class _Loaded(functools.partial[Any]):
    """Stands for a bound method, which could not be made before the pickle names its module."""

    kind: type[Patch]

    def __new__(cls) -> "_Loaded":
        return super().__new__(cls, cls.kind)

    def __setstate__(self, state: Any) -> None:
        module, is_active = state.pop("module"), state.pop("active")
        method = bind(module, self.kind.method)
        attributes = {name: getattr(method, name) for name in _READ_BY_LIBRARIES}
        attributes["__signature__"] = inspect.signature(method)
        super().__setstate__((method.__func__, (module,), None, attributes))  # type: ignore[misc]
        if is_active:
            patch = self.kind.__new__(self.kind)
            Patch.__init__(patch)
            vars(patch).update(state, name=type(module).__name__)
            register(module, patch)

    def __reduce__(self) -> tuple[Any, ...]:
        return bind, (self.args[0], self.kind.method)


def released(kind: type[Patch]) -> type:
    """What to give the old class's name. Its objects load as a method and a patch of `kind`."""
    return type(f"Released{kind.__name__}", (_Loaded,), {"kind": kind})
