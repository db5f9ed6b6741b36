"""The ops in plain PyTorch: the contract that the kernels are tested against.

The names are those in `__all__` of each family's `reference.py`.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

__all__: list[str] = []

for _file in sorted(Path(__file__).parent.glob("families/*/reference.py")):
    _module = importlib.import_module(f"cake_jit.families.{_file.parent.name}.reference")
    globals().update({name: getattr(_module, name) for name in _module.__all__})
    __all__ += _module.__all__

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
