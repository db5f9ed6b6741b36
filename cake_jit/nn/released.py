"""Opens the patched models that version 0.1.0 pickled.

There, one object was both the method and the patch, and held its module.
"""

import functools
from typing import Any

from cake_jit.nn.base import Patch
from cake_jit.nn.install import Method, register

ATTRIBUTE = "_cake_jit_replacements"  # which such a module keeps, unread, until `unpatch`


def released(kind: type[Patch]) -> type[Method]:
    """What to give the old class's name. Its objects load as a `Method` and a patch of `kind`."""

    class Released(Method):
        def __new__(cls) -> "Released":
            return functools.partial.__new__(cls, kind)  # until the state names the module

        def __setstate__(self, state: Any) -> None:
            module, is_active = state.pop("module"), state.pop("active")
            method = Method(module, kind.method)
            super().__setstate__((method.func, method.args, None, vars(method)))  # type: ignore[misc]
            if is_active:
                patch = kind.__new__(kind)
                Patch.__init__(patch)
                vars(patch).update(state, name=type(module).__name__)
                register(module, patch)

    return Released
