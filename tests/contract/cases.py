"""Finds every shipped family, its forms, and the example calls in `examples/FAMILY.py`."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from support import SHIPPED
from torch.utils._pytree import tree_leaves

import cake_jit
from cake_jit.routing.devices import target_of
from cake_jit.tuning.subject import Subject

FAMILIES = list(dict.fromkeys(map(SHIPPED.family_of, SHIPPED.forms())))
_MAX_BYTES = 2**23  # of a hard case that is run here; `tune` runs them all


def tensors_of(results):
    return [each for each in tree_leaves(results) if each is not None]


class Example(NamedTuple):
    """A call of a public function, which `cake_jit.reference` has too."""

    function: str
    arguments: Callable  # takes `Tensors`, and gives every argument by name
    tolerance: float = 0  # of each result by norm, beside the reference; 0 is bit for bit
    differentiable: bool = False
    constants: tuple = ()  # the float tensors that have no gradient

    def __call__(self, arguments, module=cake_jit):
        """The results as a flat list."""
        return tensors_of(getattr(module, self.function)(**arguments))


class Tensors:
    """Draws an example's tensors. `view` lays out those that have a row for each token."""

    def __init__(self, device, tokens=37, seed=0, view=lambda tensor: tensor):
        self.device, self.tokens, self.by_token = device, tokens, []
        self._generator, self._view = torch.Generator().manual_seed(seed), view

    def weight(self, *shape, dtype=torch.bfloat16, spread=1.0):
        return (torch.randn(shape, generator=self._generator) * spread).to(self.device, dtype)

    def rows(self, *shape, dtype=torch.bfloat16):
        return self._for_tokens(self.weight(self.tokens, *shape, dtype=dtype))

    def ids(self, count, *shape):
        ids = torch.randint(count, (self.tokens, *shape), generator=self._generator)
        return self._for_tokens(ids.to(self.device))

    def _for_tokens(self, tensor):
        self.by_token.append(self._view(tensor))
        return self.by_token[-1]


def examples():
    """By a name for pytest."""
    return {
        f"{file.stem}-{i}-{example.function}": example
        for file in sorted(Path(__file__).parent.glob("examples/*.py"))
        for i, example in enumerate(runpy.run_path(str(file))["EXAMPLES"])
    }


def launches(form, device):
    """The programs of the form's own routes on this device, and the hard cases to run them on."""
    programs = {each.hash: each for each in SHIPPED.programs(form, target_of(device).arch, {})}
    programs = [each for each in programs.values() if each.form == form]
    if not programs:
        return [], []
    cases = Subject(SHIPPED.family_of(form), form, device).hard_cases()
    return programs, [each for each in cases if each.bytes_moved <= _MAX_BYTES]
