"""What the recognizers share during one call of `patch`."""

from typing import Any

from torch import nn

from cake_jit.nn.base import Patch, Plan
from cake_jit.nn.options import Options
from cake_jit.nn.sharding import Shapes


class Context:
    def __init__(self, model: nn.Module, options: Options, fuses_experts: bool = True) -> None:
        self.model, self.options, self.fuses_experts = model, options, fuses_experts
        self.shapes = Shapes(model)
        self.parents = {child: each for each in model.modules() for child in each.children()}
        self.planned: dict[nn.Module, Plan] = {}  # so far; children come before their parents
        self.fits: dict[object, Any] = {}  # by trace, which a model's layers have in common

    def patch_of(self, module: nn.Module | None) -> Patch | None:
        """The first that is planned for it."""
        return self.planned[module].patches[0][1] if module in self.planned else None

    def children_with(self, module: nn.Module, kind: type[Patch]) -> list[str]:
        children = module._modules.items()
        return [name for name, child in children if isinstance(self.patch_of(child), kind)]
