"""One gradient formula, for eager calls and for the torch op.

The ops have first derivatives in reverse mode. PyTorch would take any others for zero.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# `save(ctx, args, results)`, as `setup_context` of an autograd function.
Save = Callable[[Any, Sequence[Any], Sequence[Any]], None]
# `backward(ctx, *grads)` gives the gradients by their tensors' names. A grad may be None.
Backward = Callable[..., Mapping[str, Tensor | None]]


class Gradient:
    def __init__(self, name: str, save: Save, backward: Backward) -> None:
        self._name, self._save, self._backward = name, save, backward

    def save(self, ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.set_materialize_grads(False)
        self._save(ctx, args, results)

    def backward(self, ctx: Any, grads: Sequence[Any], names: list[str]) -> tuple[Any, ...]:
        """One for each of `names`."""
        refuse_second_order(self._name)
        for grad in grads:
            if grad is not None:
                return tuple(map(self._backward(ctx, *grads).get, names))
        return (None,) * len(names)

    def eager(self, names: list[str]) -> Callable[..., Sequence[Any]]:
        """An autograd function, which takes a fraction of the torch op's host time.

        It is called as `apply(*args, run)`, and `run(args)` gives the results.
        """
        names = [*names, "run"]

        def forward(ctx: Any, *given: Any) -> tuple[Any, ...]:
            args = given[:-1]
            results = tuple(given[-1](args))
            self.save(ctx, args, results)
            return results

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            return self.backward(ctx, grads, names)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(
            self._name.title().replace("_", ""), (torch.autograd.Function,), methods
        )
        # `Function.apply` only adds what functorch needs, which a direct call is never under.
        apply: Callable[..., Sequence[Any]] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        return apply


def refuse_second_order(function: str) -> None:
    """For a backward. `once_differentiable` lets `torch.autograd.grad` pass without an error."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"cake_jit's {function} has no second derivative, so create_graph=True cannot be used"
        )


def refuse_tangents(function: str, tensors: Sequence[object]) -> None:
    if forward_ad._current_level < 0:
        return
    for each in tensors:
        if isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"cake_jit's {function} has no forward-mode derivative")
