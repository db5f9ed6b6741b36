"""An op whose class weights may be left out."""

from collections.abc import Callable
from typing import Any

from cake_jit.ops.autograd import Backward, Save
from cake_jit.ops.composite import CompositeOp


class WeightedOp:
    """A `CompositeOp` whose last parameter is `class_weights: Tensor | None`.

    Exported programs rely on schemas that lack it, so a call with weights goes to a second torch
    op, `weighted_NAME`. `run`, `fake` and `save` always get every argument.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        save: Save | None = None,
        backward: Backward | None = None,
    ) -> None:
        def run_unweighted(*args: Any) -> Any:
            return run(*args, None)

        run_unweighted.__annotations__ = dict(run.__annotations__)
        del run_unweighted.__annotations__["class_weights"]
        self._weighted = CompositeOp(f"weighted_{name}", run, fake, save=save, backward=backward)
        self._unweighted = CompositeOp(
            name,
            run_unweighted,
            lambda *args: fake(*args, None),
            save=save and (lambda ctx, args, results: save(ctx, (*args, None), results)),
            backward=backward,
        )

    def __call__(self, *args: Any) -> Any:
        return self._unweighted(*args[:-1]) if args[-1] is None else self._weighted(*args)
