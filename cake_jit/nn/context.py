"""What the recognizers share during one call of `patch`."""

from typing import Any

from torch import nn

from cake_jit.nn.options import Options
from cake_jit.nn.sharding import Shapes


class Context:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self.shapes = Shapes(model)
        self.planned: set[nn.Module] = set()  # so far; children come before their parents
        self.fits: dict[object, Any] = {}  # by trace, which a model's layers have in common
