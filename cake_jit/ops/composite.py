"""An op of several launches, or of launches and PyTorch's own kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cake_jit.ops import library
from cake_jit.ops.arguments import any_requires_grad
from cake_jit.ops.autograd import Backward, Gradient, Save, refuse_tangents
from cake_jit.ops.signature import Signature, names_in, returns_of


class CompositeOp:
    """Is called like `run`, whose annotations give the schema. The caller has made the checks.

    Args:
        name: Its name in `torch.ops.cake_jit`.
        run: Does the work on real tensors, and returns new ones.
        fake: Takes the same arguments, and only allocates the results.
        save: With `backward`, gives the op a gradient. `run` must then return a tuple or a list.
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
        self.name, self.run, self._signature = name, run, Signature(run)
        arguments, self._returns = self._signature.schema(), returns_of(run)
        self._names = names_in(arguments)
        self._flatten = self._signature.flattener(self._names)
        self._tensors_of = self._signature.flattener(
            [self._signature.names[i] for i in self._signature.tensors]
        )
        self._args_of = self._signature.unflattener(self._names)
        gradient = Gradient(name, save, backward) if save and backward else None
        self._apply = None if gradient is None else gradient.eager(self._signature.names)
        self._op = library.define(
            f"{name}({arguments}) -> {self._returns}",
            self._kernel,
            lambda *arguments: self._returned(fake(*self._args_of(*arguments)), is_real=False),
            gradient is not None,
        )
        if gradient is not None:
            self._set_gradient(gradient)

    def __call__(self, *args: Any) -> Any:
        tensors = self._tensors_of(*args)
        direct = library.is_direct(tensors)
        if self._apply is not None:
            refuse_tangents(self.name, tensors)
            if direct and any_requires_grad(*tensors):
                return self._apply(*args, self._run_on)
        return self.run(*args) if direct else self._op(*self._flatten(*args))

    def _run_on(self, args: Sequence[Any]) -> Any:
        return self.run(*args)

    def _kernel(self, *arguments: Any) -> Any:
        return self._returned(self.run(*self._args_of(*arguments)), is_real=True)

    def _set_gradient(self, gradient: Gradient) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            gradient.save(ctx, self._args_of(*inputs), output)

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            each = grads[0] if self._returns == "Tensor[]" else grads
            return gradient.backward(ctx, each, self._names)

        library.set_gradient(self._op, save, backward)

    def _returned(self, results: Any, is_real: bool) -> Any:
        if self._returns == "Tensor":
            return results
        if self._returns != "Tensor[]":
            return tuple(results[0].new_empty(0) if each is None else each for each in results)
        return list(map(_unshared, results)) if is_real else results


def _unshared(tensor: Tensor) -> Tensor:
    """A torch op's results may not share memory, as the halves of one GEMM's result do."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
